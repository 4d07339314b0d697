//! Asks the C compiler how a distribution's headers lay our items out.
//!
//! Each question is one line of C that defines a pair of integers, and the answers are read from
//! the object file. Nothing is linked or run, so the headers may be another system's.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use object::{Object, ObjectSection, ObjectSymbol};

use crate::compare::Testimony;
use crate::ours::{Abi, Place, Shape};

enum Subject {
    Record(&'static str),
    Field(&'static str, &'static str),
    Constant(&'static str),
}

/// What the headers under `root` say about the items of `abi`.
#[must_use]
pub fn testimony(abi: &Abi, root: &Path) -> Testimony {
    let mut testimony = Testimony::default();
    // rdma-core's headers repeat parts of the kernel's, so each module's are compiled apart.
    for module in ["ibvrs_abi::verbs", "ibvrs_abi::efadv", "ibvrs_abi::rdmacm", "ibvrs_abi::kernel"]
    {
        let headers = abi.headers.iter().filter(|(named_in, _)| named_in.starts_with(module));
        let headers: Vec<_> = headers.map(|(_, header)| header).collect();
        let (subjects, questions): (Vec<_>, Vec<_>) = questions(abi, module).into_iter().unzip();
        for (index, [first, second]) in ask(root, &headers, &questions) {
            match subjects[index] {
                Subject::Record(name) => {
                    let shape = Shape { size: first as usize, align: second as usize };
                    testimony.shapes.insert(name, shape);
                }
                Subject::Field(record, name) => {
                    let place = Place { offset: first as usize, size: second as usize };
                    testimony.places.insert((record, name), place);
                }
                Subject::Constant(name) => {
                    testimony.values.insert(name, first);
                }
            }
        }
    }
    testimony
}

/// A C initialiser for each item in or below `module`.
fn questions(abi: &Abi, module: &str) -> Vec<(Subject, String)> {
    let mut questions = Vec::new();
    for record in abi.records.iter().filter(|record| record.module.starts_with(module)) {
        let c_type = record.c_type;
        let shape = format!("sizeof({c_type}), _Alignof({c_type})");
        questions.push((Subject::Record(record.name), shape));
        for field in &record.fields {
            let member = field.designator;
            let place = format!(
                "__builtin_offsetof({c_type}, {member}), sizeof((({c_type} *)0)->{member})"
            );
            questions.push((Subject::Field(record.name, field.name), place));
        }
    }
    let constants = abi.constants.iter().filter(|constant| constant.module.starts_with(module));
    questions.extend(constants.map(|c| (Subject::Constant(c.name), c.name.to_owned())));
    questions
}

/// Returns the answers by index. A question that does not compile is withdrawn and has none.
fn ask(root: &Path, headers: &[&&str], questions: &[String]) -> HashMap<usize, [i64; 2]> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let mut open: BTreeMap<_, _> = questions.iter().enumerate().collect();
    loop {
        let mut source = String::from("#include <stddef.h>\n#include <netinet/in.h>\n");
        source.extend(headers.iter().map(|header| format!("#include <{header}>\n")));
        for (index, question) in &open {
            // The file name in a diagnostic then tells which question it is about.
            writeln!(source, "#line 1 \"question_{index}\"").unwrap();
            writeln!(source, "const long long answer_{index}[2] = {{ {question} }};").unwrap();
        }
        fs::write(folder.path().join("probe.c"), source).expect("writing the probe");

        let output = Command::new("cc")
            .args(["-c", "probe.c", "--sysroot"])
            .arg(root)
            .current_dir(&folder)
            .env("LC_ALL", "C")
            .output()
            .expect("running cc; install gcc");
        if output.status.success() {
            return answers(&fs::read(folder.path().join("probe.o")).expect("the object file"));
        }

        let diagnostics = String::from_utf8_lossy(&output.stderr);
        let before = open.len();
        for error in diagnostics.lines().filter(|line| line.contains("error:")) {
            let index = error.strip_prefix("question_").and_then(|rest| rest.split(':').next());
            if let Some(index) = index.and_then(|index| index.parse().ok()) {
                open.remove(&index);
            }
        }
        let needed = "libibverbs-dev, librdmacm-dev, linux-libc-dev and libc6-dev";
        assert!(open.len() < before, "{diagnostics}\ninstall {needed} in {}", root.display());
    }
}

fn answers(image: &[u8]) -> HashMap<usize, [i64; 2]> {
    let file = object::File::parse(image).expect("an ELF object");
    let answer = |symbol: object::Symbol| {
        let index = symbol.name().ok()?.strip_prefix("answer_")?.parse().ok()?;
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        let bytes = section.data_range(symbol.address(), symbol.size()).ok()??;
        let &[first, second] = bytes.as_chunks().0 else { return None };
        Some((index, [first, second].map(i64::from_ne_bytes)))
    };
    file.symbols().filter_map(answer).collect()
}
