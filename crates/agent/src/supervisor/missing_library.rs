//! Says what kept a program from loading: a missing shared library, or the end of its own file.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use farprof_log::Logged;

use super::launcher::Resolved;

/// The status with which the loaders of glibc and musl give up.
pub const LOADER_FAILED: i32 = 127;

pub fn loader_of(program: &Path) -> Option<PathBuf> {
    let elf = farprof_elf::Elf::open(&File::open(program).ok()?).ok()?;
    let name = elf.bytes().get(elf.section(".interp")?.stored)?;
    Some(OsStr::from_bytes(name.split(|byte| *byte == 0).next()?).into())
}

/// What to tell the user, if the program's file ends before its code and data do.
pub fn cut_short(program: &Resolved) -> Option<String> {
    let path = PathBuf::from(OsStr::from_bytes(&program.full_path()));
    let elf = farprof_elf::Elf::open(&File::open(&path).ok()?).ok()?;
    let loaded = elf.segments.iter().filter(|segment| segment.file_size > 0);
    let needed = loaded.map(|segment| segment.offset.0.saturating_add(segment.file_size)).max()?;
    let size = elf.bytes().len() as u64;
    (size < needed).then(|| {
        format!(
            "the program crashed because {} is damaged: it has {size} of at least {needed} bytes\n\
             Copy or build it again.",
            path.display()
        )
    })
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
    advice(&listed.ok_or_log("ask the loader for missing libraries")?.stderr)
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
