//! Reads the declarations out of the source of `abi/`.

use std::fs;
use std::path::Path;

use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Attribute, Expr, ExprLit, Ident, Item, Lit, LitStr, Meta, Result, Token, Type};

#[derive(Default)]
pub struct Declarations {
    pub records: Vec<Record>,
    pub constants: Vec<Constant>,
    /// The C headers that the modules' documentation names, each after its module.
    pub headers: Vec<(String, String)>,
    /// Where an item is declared by other means than the macros.
    pub strays: Vec<String>,
}

/// A struct or a union.
pub struct Record {
    pub module: String,
    pub name: String,
    pub c_type: String,
    pub doc: String,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: String,
    pub designator: String,
    pub doc: String,
}

pub struct Constant {
    pub module: String,
    pub name: String,
    /// The newtype of an enumeration or a mask; `None` for a plain integer.
    pub newtype: Option<String>,
}

impl Declarations {
    /// Reads the module in `file` and those below it. `module` is the public path to its items.
    pub fn read(&mut self, file: &Path, module: &str) {
        let source = fs::read_to_string(file).unwrap_or_else(|e| panic!("{}: {e}", file.display()));
        let syntax = syn::parse_file(&source).unwrap_or_else(|e| panic!("{}: {e}", file.display()));
        self.note_headers(module, &doc(&syntax.attrs));

        for (index, item) in syntax.items.into_iter().enumerate() {
            let understood = match item {
                // No header declares these.
                Item::Mod(child) if child.ident == "private" || child.ident == "padding" => true,
                Item::Mod(child) if child.content.is_none() => {
                    let name = child.ident.to_string();
                    let leaf = file.with_file_name(format!("{name}.rs"));
                    let file =
                        if leaf.exists() { leaf } else { leaf.with_extension("").join("mod.rs") };
                    match child.vis {
                        // A private module's items are re-exported by its parent.
                        syn::Visibility::Inherited => self.read(&file, module),
                        _ => self.read(&file, &format!("{module}::{name}")),
                    }
                    true
                }
                Item::Macro(call) => {
                    let name = call.mac.path.get_ident().map(Ident::to_string).unwrap_or_default();
                    let body = |input: ParseStream| self.invocation(&name, module, input);
                    name == "macro_rules" || body.parse2(call.mac.tokens).is_ok()
                }
                // An alias has no layout of its own: the fields of its type are checked.
                Item::Type(_) | Item::Use(_) => true,
                _ => false,
            };
            if !understood {
                self.strays.push(format!("item {} of {}", index + 1, file.display()));
            }
        }
    }

    fn note_headers(&mut self, module: &str, doc: &str) {
        let quoted = doc.split('`').filter_map(|text| text.strip_prefix('<')?.strip_suffix('>'));
        for header in quoted.filter(|header| !header.contains('*')) {
            self.headers.push((module.to_owned(), header.to_owned()));
        }
    }

    fn invocation(&mut self, name: &str, module: &str, input: ParseStream) -> Result<()> {
        while !input.is_empty() {
            let doc = doc(&Attribute::parse_outer(input)?);
            match name {
                "c_struct" | "c_union" | "wire_struct" => self.record(module, doc, input)?,
                "c_enum" | "c_flags" => {
                    Ident::parse_any(input)?;
                    let newtype = input.parse::<Ident>()?.to_string();
                    input.parse::<Token![:]>()?;
                    self.constants(module, Some(&newtype), input)?;
                }
                "c_const" => self.constants(module, None, input)?,
                _ => return Err(input.error("not one of the declaring macros")),
            }
        }
        Ok(())
    }

    /// `struct NAME [= "C type"] { FIELD, ... }`, or the same with `union`.
    fn record(&mut self, module: &str, doc: String, input: ParseStream) -> Result<()> {
        let keyword = Ident::parse_any(input)?;
        let name = input.parse::<Ident>()?.to_string();
        let c_type = match input.parse::<Option<Token![=]>>()? {
            Some(_) => input.parse::<LitStr>()?.value(),
            None => format!("{keyword} {name}"),
        };
        let body;
        syn::braced!(body in input);
        let fields = body.parse_terminated(field, Token![,])?.into_iter().collect();
        self.records.push(Record { module: module.to_owned(), name, c_type, doc, fields });
        Ok(())
    }

    /// `TYPE { NAME = VALUE, ... }`
    fn constants(&mut self, module: &str, newtype: Option<&str>, input: ParseStream) -> Result<()> {
        input.parse::<Type>()?;
        let body;
        syn::braced!(body in input);
        let name = |input: ParseStream| {
            let name = input.parse::<Ident>()?;
            input.parse::<Token![=]>()?;
            input.parse::<Expr>().map(|_| name.to_string())
        };
        for name in body.parse_terminated(name, Token![,])? {
            let (module, newtype) = (module.to_owned(), newtype.map(str::to_owned));
            self.constants.push(Constant { module, name, newtype });
        }
        Ok(())
    }
}

/// `NAME [as "designator"]: TYPE`
fn field(input: ParseStream) -> Result<Field> {
    let doc = doc(&Attribute::parse_outer(input)?);
    let name = input.parse::<Ident>()?.to_string();
    let designator = match input.parse::<Option<Token![as]>>()? {
        Some(_) => input.parse::<LitStr>()?.value(),
        None => name.clone(),
    };
    input.parse::<Token![:]>()?;
    input.parse::<Type>()?;
    Ok(Field { name, designator, doc })
}

/// The documentation among `attributes`, on one line.
fn doc(attributes: &[Attribute]) -> String {
    let lines = attributes.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(pair) if pair.path.is_ident("doc") => match &pair.value {
            Expr::Lit(ExprLit { lit: Lit::Str(line), .. }) => Some(line.value()),
            _ => None,
        },
        _ => None,
    });
    lines.collect()
}
