//! A private mount namespace, so that the host cannot see a target's files by their paths.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::Process;

/// Its holder waits on a pipe from this process, so it ends with us however we end.
pub struct Namespace(Child);

impl Namespace {
    /// `mounts` is the script that furnishes it.
    pub fn new(mounts: &str) -> Self {
        let script = format!("{mounts}\necho\nread -r _");
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // Ctrl-C in `cargo xtask target` is not for the holder.
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut holder = command.spawn().expect("unshare, from util-linux");
        let ready = holder.stdout.as_mut().unwrap().read_exact(&mut [0]);
        let namespace = Self(holder);
        ready.expect("a test target needs root, to make a mount namespace: run `cargo xtask test`");
        namespace
    }

    /// The words that run a command inside, as root, with `options` for nsenter.
    pub fn enter(&self, options: &[String]) -> Vec<String> {
        [&["nsenter".into(), format!("--mount=/proc/{}/ns/mnt", self.0.id())], options, &["--".into()]]
            .concat()
    }

    pub fn processes(&self) -> Vec<Process> {
        let own = std::fs::read_link(format!("/proc/{}/ns/mnt", self.0.id())).unwrap();
        Process::all_with("ns/mnt", &own).into_iter().filter(|process| process.id() != self.0.id()).collect()
    }

    /// The back door to an absolute path inside.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.0.id()).into()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
