//! Turns every declaration in `abi/` into Rust that measures the real item, so that a new one is
//! checked from the moment it is declared.

mod declarations;

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use declarations::{Constant, Declarations, Field, Record};

const ABI_SOURCE: &str = "../../abi/src";
const MUMMY_SPELLINGS: &str = "mummy-spellings.txt";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={ABI_SOURCE}");
    println!("cargo::rerun-if-changed={MUMMY_SPELLINGS}");
    let mut abi = Declarations::default();
    abi.read(&Path::new(ABI_SOURCE).join("lib.rs"), "ibvrs_abi");

    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("ours.rs"), ours(&abi)?)?;
    fs::write(out_dir.join("mummy.rs"), mummy(&abi, &fs::read_to_string(MUMMY_SPELLINGS)?)?)?;
    Ok(())
}

/// An expression of type `Abi`, for `src/ours.rs`.
fn ours(abi: &Declarations) -> Result<String, fmt::Error> {
    let mut code = format!("Abi {{ headers: &{:?}, strays: &{:?},\n", abi.headers, abi.strays);
    writeln!(code, "records: vec![")?;
    for Record { module, name, c_type, doc, fields } in &abi.records {
        let path = format!("{module}::{name}");
        writeln!(code, "Record {{ name: {name:?}, c_type: {c_type:?}, doc: {doc:?},")?;
        writeln!(code, "module: {module:?}, shape: Shape::of::<{path}>(), fields: vec![")?;
        for Field { name, designator, doc } in fields {
            write!(code, "Field {{ name: {name:?}, designator: {designator:?}, doc: {doc:?}, ")?;
            writeln!(code, "place: place!({path}, {name}) }},")?;
        }
        writeln!(code, "] }},")?;
    }
    writeln!(code, "], constants: vec![")?;
    for Constant { module, name, newtype } in &abi.constants {
        let value = format!("{module}::{name}{} as i64", if newtype.is_some() { ".0" } else { "" });
        writeln!(code, "Constant {{ module: {module:?}, name: {name:?}, value: {value} }},")?;
    }
    Ok(code + "] }")
}

/// Statements that measure rdma-mummy-sys's version of each public item, for `tests/mummy.rs`.
fn mummy(abi: &Declarations, spellings: &str) -> Result<String, fmt::Error> {
    let spellings: HashMap<_, _> = spellings
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(' '))
        .map(|(ours, theirs)| (ours, theirs.trim()))
        .collect();
    let spell = |ours: &str, usual: &str| {
        Some(*spellings.get(ours).unwrap_or(&usual)).filter(|&name| name != "-").map(str::to_owned)
    };
    let public = |module: &str| module == "ibvrs_abi::verbs";

    let mut code = String::from("{\n");
    for Record { name, fields, .. } in abi.records.iter().filter(|record| public(&record.module)) {
        let Some(theirs) = spell(name, name) else { continue };
        writeln!(code, "record!({name:?}, {theirs});")?;
        for field in fields {
            let usual = if field.designator == "type" { "type_" } else { &field.designator };
            if let Some(path) = spell(&format!("{name}.{}", field.name), usual) {
                writeln!(code, "field!({name:?}, {:?}, {theirs}, {path});", field.name)?;
            }
        }
    }
    for Constant { name, newtype, .. } in abi.constants.iter().filter(|c| public(&c.module)) {
        let scope = newtype.as_ref().map_or(Some("self".to_owned()), |name| spell(name, name));
        if let Some(path) = scope.and_then(|scope| spell(name, &format!("{scope}::{name}"))) {
            writeln!(code, "constant!({name:?}, {path});")?;
        }
    }
    Ok(code + "}")
}
