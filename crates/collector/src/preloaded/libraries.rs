//! The libraries that the agent carries for programs to load.
//!
//! Each is cached beside the agent, under its checksum. A file that went with the session would
//! make the loader complain in every program that starts after the session has been cut.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use farprof_log::{Logged, info};
use farprof_wire::collector::LoginUser;
use rustix::fs::StatVfsMountFlags;
use rustix::process::Uid;

const UNUSED: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub struct Library {
    name: &'static str,
    bytes: &'static [u8],
}

pub const HEAP: Library =
    Library { name: "heap", bytes: include_bytes!(concat!(env!("OUT_DIR"), "/preload")) };
/// The heap shim for 32-bit Arm programs. It is empty but in the agent for aarch64.
pub const NARROW_HEAP: Library =
    Library { name: "heap", bytes: include_bytes!(concat!(env!("OUT_DIR"), "/narrow_preload")) };
pub const HPC: Library = Library { name: "hpc", bytes: include_bytes!(concat!(env!("OUT_DIR"), "/hpc")) };
pub const ITT: Library = Library { name: "itt", bytes: include_bytes!(concat!(env!("OUT_DIR"), "/itt")) };

impl Library {
    /// One that the host has sent for this run.
    pub fn new(name: &'static str, bytes: &[u8]) -> Self {
        Self { name, bytes: bytes.to_vec().leak() }
    }

    pub fn bytes(&self) -> Result<&'static [u8]> {
        ensure!(!self.bytes.is_empty(), "this agent was built without its {} library", self.name);
        Ok(self.bytes)
    }

    pub fn file_name(&self) -> String {
        format!("{}{:08x}.so", self.prefix(), crc32fast::hash(self.bytes))
    }

    /// Gives a path from which `user` can load it.
    pub fn install(&self, user: LoginUser) -> Result<String> {
        self.bytes()?;
        // The kernel keeps each thread's user apart, so the collector's own rights stay.
        let install = || {
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(user.uid), None)?;
            let mut failure = anyhow!("the target has no private directory");
            for directory in farprof_sys::directories::private() {
                info!("installing the {} library in {}", self.name, directory.display());
                match self.install_in(&directory).logged("install it there") {
                    Ok(path) => return Ok(path),
                    Err(error) => failure = error.context(format!("cannot use {}", directory.display())),
                }
            }
            Err(failure)
        };
        std::thread::scope(|scope| scope.spawn(install).join())
            .map_err(|_| anyhow!("the installer failed"))?
    }

    /// How its file's name starts.
    pub fn prefix(&self) -> String {
        format!("libfarprof-{}-", self.name)
    }

    fn install_in(&self, directory: &Path) -> Result<String> {
        let prefix = self.prefix();
        let path: PathBuf = directory.join(self.file_name());
        let text = path.to_str().filter(|text| !text.contains([' ', ':', '$']));
        let text = text.context("the loader cannot take its name")?;
        ensure!(
            !rustix::fs::statvfs(directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
            "it is mounted noexec"
        );
        if fs::read(&path).is_ok_and(|bytes| bytes == self.bytes) {
            let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
            return Ok(text.to_owned());
        }
        let mut file = tempfile::Builder::new().prefix("upload-").tempfile_in(directory)?;
        file.write_all(self.bytes)?;
        file.persist(&path)?;
        for other in fs::read_dir(directory)?.flatten() {
            let age = other
                .metadata()
                .and_then(|file| file.modified())
                .map(|time| time.elapsed().unwrap_or_default());
            if other.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
                && age.is_ok_and(|age| age > UNUSED)
            {
                let _ = fs::remove_file(other.path());
            }
        }
        Ok(text.to_owned())
    }
}
