//! Holds the code to the parts of `docs/architecture.md` that can be checked mechanically.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// Each crate, and those of ours that it may depend on outside its tests.
const MAY_USE: &[(&str, &str)] = &[
    ("wire", ""),
    ("log", "wire"),
    ("session", "log wire"),
    ("elf", ""),
    ("unwind", "elf"),
    ("capture", "elf unwind wire"),
    ("symbols", "elf log unwind wire"),
    ("access", "capture elf symbols unwind wire"),
    ("demangle", "wire"),
    ("shm", ""),
    ("cpython", ""),
    ("sys", "log shm unwind wire"),
    ("patch", "elf unwind"),
    ("preload", "cpython shm unwind"),
    ("itt", "shm"),
    ("hpc", "shm unwind"),
    ("gpu", "shm"),
    ("runtimes", "capture cpython elf log patch sys unwind wire"),
    ("collector", "access capture demangle elf log patch runtimes shm symbols sys unwind wire"),
    ("agent", "collector elf log session symbols sys wire"),
    ("remote", "log wire"),
    ("code", "unwind"),
    ("uarch", "demangle wire"),
    ("profile", "code demangle uarch wire"),
    ("pprof", "wire"),
    ("report", "code pprof profile symbols uarch wire"),
    ("import", "access capture elf pprof symbols unwind wire"),
    ("web", "profile report session wire"),
    ("farprof", "demangle elf import log profile remote report session symbols uarch web wire"),
    ("testkit", "wire"),
    ("xtask", "profile testkit wire"),
];

#[test]
fn crates_depend_only_on_what_they_may_know() {
    let metadata = Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--format-version=1"]).output();
    let metadata: Value = serde_json::from_slice(&metadata.unwrap().stdout).unwrap();
    let name_of =
        |package: &Value| package["name"].as_str().unwrap().trim_start_matches("farprof-").to_owned();
    for package in metadata["packages"].as_array().unwrap() {
        let name = name_of(package);
        let (_, allowed) =
            MAY_USE.iter().find(|row| row.0 == name).unwrap_or_else(|| panic!("add {name} to MAY_USE"));
        for dependency in package["dependencies"].as_array().unwrap() {
            if dependency["path"].is_string() && dependency["kind"].is_null() {
                let used = name_of(dependency);
                assert!(
                    allowed.split(' ').any(|allowed| allowed == used),
                    "{name} must not depend on {used}"
                );
            }
        }
    }
}

fn rust_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// Whether `code` imports the module `name`, or anything from it.
fn uses_module(code: &str, name: &str) -> bool {
    let names_it =
        |text: &str| text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name);
    let imports = code.split("use ").skip(1).filter_map(|rest| rest.split(';').next());
    code.contains(&format!("crate::{name}::"))
        || imports
            .filter(|import| ["crate::", "self::", "super::"].iter().any(|root| import.starts_with(root)))
            .any(names_it)
}

/// Only `analyses` imports the sources, and nothing imports `analyses`: the crate's root calls it. So no
/// circle of imports can pass through a source.
#[test]
fn no_source_is_imported_by_another_or_by_what_they_share() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../collector/src");
    let mut files_in_sources = 0;
    for path in rust_files(&root) {
        let (file, text) = (path.strip_prefix(&root).unwrap(), fs::read_to_string(&path).unwrap());
        let code =
            text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
        assert_eq!(
            uses_module(&code, "sources"),
            file == Path::new("analyses.rs"),
            "{file:?} and the sources"
        );
        assert!(!uses_module(&code, "analyses"), "{file:?} imports analyses");

        if let Ok(within) = file.strip_prefix("sources") {
            // This many steps up lead out of the source's own directory.
            let depth = within.components().count() - usize::from(within.ends_with("mod.rs"));
            let (code, tests) = code.split_once("#[cfg(test)]\nmod tests {").unwrap_or((&code, ""));
            let leaves = |code: &str, steps: usize| code.contains(&"super::".repeat(steps.max(1)));
            assert!(!leaves(code, depth) && !leaves(tests, depth + 1), "{file:?} reaches out of its source");
            files_in_sources += 1;
        }
    }
    assert!(files_in_sources > 0);
}
