//! Fortran's procedures as `module::procedure`, from the symbols of gfortran, Flang and Intel's compilers.
//!
//! An external procedure's trailing underscore stays, since C names can end in one too. Debug data has the
//! name without it.

pub(crate) fn demangle(symbol: &str) -> Option<String> {
    gfortran(symbol).or_else(|| flang(symbol)).or_else(|| intel(symbol))
}

/// Every compiler writes names in lower case, which leaves capitals for its own marks.
fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_lowercase())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'$'))
}

fn in_module(module: &str, procedure: &str) -> Option<String> {
    // A submodule follows its module after a dot.
    let module = module.split('.').next()?;
    (is_name(module) && is_name(procedure)).then(|| format!("{module}::{procedure}"))
}

fn gfortran(symbol: &str) -> Option<String> {
    let (module, procedure) = symbol.strip_prefix("__")?.split_once("_MOD_")?;
    in_module(module, procedure)
}

fn intel(symbol: &str) -> Option<String> {
    let (module, procedure) = symbol.strip_suffix('_')?.split_once("_mp_")?;
    in_module(module, procedure)
}

/// `_Q`, then scopes that each start with a capital: module, submodule, host procedure and procedure.
fn flang(symbol: &str) -> Option<String> {
    let mut rest = symbol.strip_prefix("_Q")?;
    let mut path = Vec::new();
    loop {
        let (scope, names) = rest.split_at_checked(1)?;
        let name;
        (name, rest) =
            names.split_at(names.find(|next: char| next.is_ascii_uppercase()).unwrap_or(names.len()));
        match scope {
            "S" => {}
            // The main program is a host with no name.
            "F" if name.is_empty() => {}
            "M" | "F" | "P" if is_name(name) => path.push(name),
            _ => return None,
        }
        if rest.is_empty() {
            return (scope == "P").then(|| path.join("::"));
        }
    }
}
