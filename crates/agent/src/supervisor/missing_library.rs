//! Names the shared library that kept a program from starting.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::launcher::Resolved;

/// The status with which the loaders of glibc and musl give up.
pub const LOADER_FAILED: i32 = 127;

pub fn loader_of(program: &Path) -> Option<PathBuf> {
    let elf = farprof_elf::Elf::open(&File::open(program).ok()?).ok()?;
    let name = elf.bytes().get(elf.section(".interp")?.stored)?;
    Some(OsStr::from_bytes(name.split(|byte| *byte == 0).next()?).into())
}

/// Asks the program's own loader, which lists the libraries without running anything.
pub fn ask_loader(program: &Resolved) -> Option<String> {
    let directory = Path::new(OsStr::from_bytes(&program.directory));
    let path = directory.join(OsStr::from_bytes(&program.path));
    let environment =
        program.environment.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)));
    let listed = Command::new(loader_of(&path)?)
        .arg("--list")
        // $ORIGIN is the real file's directory.
        .arg(path.canonicalize().ok()?)
        .env_clear()
        .envs(environment)
        .current_dir(directory)
        .stdin(Stdio::null())
        .output();
    advice(&listed.ok()?.stderr)
}

/// What to tell the user, if `stderr` holds a loader's complaint.
pub fn advice(stderr: &[u8]) -> Option<String> {
    let stderr = String::from_utf8_lossy(stderr);
    let complaints = ["error while loading shared libraries: ", "Error loading shared library "];
    let (library, _) = complaints.iter().find_map(|start| stderr.split_once(start))?.1.split_once(": ")?;
    Some(format!(
        "the loader cannot find the library {library}\n\
         If a script sets up its path, give that with --setup SCRIPT. Or try --login, or --env LD_LIBRARY_PATH=DIR."
    ))
}
