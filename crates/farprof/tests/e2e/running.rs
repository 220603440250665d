//! Shared by the tests that act on a collection while it runs.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use farprof_testkit::{Host, Outcome, wait_until};

/// It is killed if the test fails first.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(mut command: Command) -> Self {
        Self(Some(
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
        ))
    }

    pub fn pid(&self) -> String {
        self.0.as_ref().unwrap().id().to_string()
    }

    pub fn is_running(&self) -> bool {
        is_running(&self.pid())
    }

    pub fn signal(&self, name: &str) {
        farprof_testkit::output(Command::new("sh").args(["-c", "kill -s $0 $1", name, &self.pid()]));
    }

    pub fn finish(mut self) -> Outcome {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Waits until `file` has `count` more lines than it has now, and gives the first.
#[track_caller]
pub fn wait_for_more_lines(file: &Path, count: usize) -> String {
    wait_for_lines(file, lines(file).len() + count)
}

/// Waits until `file` has `count` lines, and gives the first.
#[track_caller]
pub fn wait_for_lines(file: &Path, count: usize) -> String {
    wait_until("the program's progress", || lines(file).len() >= count);
    lines(file).swap_remove(0)
}

fn lines(file: &Path) -> Vec<String> {
    std::fs::read_to_string(file).unwrap_or_default().lines().map(String::from).collect()
}

pub fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The names of the files in the host's directory that look like results, sorted.
pub fn results(host: &Host) -> Vec<String> {
    let names = std::fs::read_dir(host.directory()).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> =
        names.map(|name| name.into_string().unwrap()).filter(|name| name.contains("farprof")).collect();
    names.sort();
    names
}
