//! A person at a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::Outcome;

const PATIENCE: Duration = Duration::from_secs(120);

/// A command in the foreground of its own pseudo-terminal.
pub struct Terminal {
    child: Child,
    keyboard: File,
    output: Receiver<Vec<u8>>,
    screen: String,
    /// The end of what the last `expect` matched.
    seen: usize,
}

impl Terminal {
    pub fn spawn(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let device = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        // Otherwise Ctrl-C also discards unread output, which on a loaded machine can include the answer to it.
        let mut modes = tcgetattr(&device).unwrap();
        modes.local_modes |= LocalModes::NOFLSH;
        tcsetattr(&device, OptionalActions::Now, &modes).unwrap();
        command.stdin(device.try_clone().unwrap()).stdout(device.try_clone().unwrap());
        command.stderr(device.try_clone().unwrap()).env("TERM", "xterm");
        let take_terminal = move || {
            rustix::process::setsid()?;
            // A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
            // SAFETY: the default action runs no code of ours.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(rustix::process::ioctl_tiocsctty(&device)?)
        };
        // SAFETY: the closure makes three system calls and does not allocate.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();
        let (sender, output) = mpsc::channel();
        let mut display = keyboard.try_clone().unwrap();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut buffer) {
                let _ = sender.send(buffer[..length].into());
            }
        });
        Self { child, keyboard, output, screen: String::new(), seen: 0 }
    }

    /// Waits until `text` appears, after what was last expected.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Self {
        loop {
            if let Some(at) = self.screen[self.seen..].find(text) {
                self.seen += at + text.len();
                return self;
            }
            assert!(self.read_more(), "{text:?} did not appear in:\n{}", self.screen);
        }
    }

    /// As [`Self::expect`], for texts that may come in any order.
    #[track_caller]
    pub fn expect_all(&mut self, texts: &[&str]) -> &mut Self {
        let (start, mut end) = (self.seen, self.seen);
        for text in texts {
            self.seen = start;
            end = end.max(self.expect(text).seen);
        }
        self.seen = end;
        self
    }

    /// Waits until the program in the foreground is blocked. OpenSSH misses a Ctrl-C that comes between
    /// its prompt and its read, which only a test is quick enough to type.
    pub fn wait_for_reader(&mut self) -> &mut Self {
        crate::wait_until("a read of the terminal", || {
            let reader = rustix::termios::tcgetpgrp(&self.keyboard).unwrap().as_raw_pid();
            std::fs::read_to_string(format!("/proc/{reader}/stat")).unwrap().contains(") S ")
        });
        self
    }

    /// All that has been read so far.
    pub fn screen(&self) -> &str {
        &self.screen
    }

    /// Types. Ctrl-C is `"\x03"`.
    pub fn send(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for the end. Both streams of the outcome hold the whole screen.
    pub fn finish(&mut self) -> Outcome {
        while self.read_more() {}
        crate::wait_until(&format!("the end of:\n{}", self.screen), || {
            self.child.try_wait().unwrap().is_some()
        });
        Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: self.screen.clone(),
            stderr: self.screen.clone(),
        }
    }

    fn read_more(&mut self) -> bool {
        self.output
            .recv_timeout(PATIENCE)
            .map(|bytes| self.screen += &String::from_utf8_lossy(&bytes))
            .is_ok()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
