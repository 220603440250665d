//! Shares the terminal with the client.
//!
//! The client has its own process group, so Ctrl-C does not reach it. When it turns to the terminal
//! to ask for a password, the kernel stops it. We then put it in the foreground until it has
//! logged in, as a shell's `fg` would.

pub use platform::*;

#[cfg(unix)]
mod platform {
    use std::fs::File;
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::{Child, Command, ExitStatus};
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use farprof_log::Logged;
    use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, killpg, signal};
    use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
    use nix::unistd::{Pid, getpgrp, tcsetpgrp};
    use rustix::process::{WaitId, WaitIdOptions, waitid};

    /// Clients of several targets take turns to prompt.
    static TERMINAL: Mutex<()> = Mutex::new(());

    pub fn shield_from_ctrl_c(command: &mut Command) {
        let stop_at_the_terminal = || {
            for stop in [Signal::SIGTTIN, Signal::SIGTTOU] {
                // SAFETY: the default action runs no code of ours.
                unsafe { signal(stop, SigHandler::SigDfl) }?;
            }
            Ok(())
        };
        // SAFETY: `signal` is async-signal-safe, and the closure does not allocate.
        unsafe { command.process_group(0).pre_exec(stop_at_the_terminal) };
    }

    pub fn wants_terminal(child: &Child) -> bool {
        let child = WaitId::Pid(rustix::process::Pid::from_child(child));
        matches!(waitid(child, WaitIdOptions::STOPPED | WaitIdOptions::NOHANG), Ok(Some(_)))
    }

    pub fn resume(child: &Child) {
        let _ = killpg(group(child), Signal::SIGCONT);
    }

    pub fn terminate(child: &mut Child) {
        let _ = killpg(group(child), Signal::SIGTERM);
        resume(child);
    }

    pub fn ended_by_ctrl_c(status: ExitStatus) -> bool {
        status.signal() == Some(Signal::SIGINT as i32)
    }

    fn group(child: &Child) -> Pid {
        Pid::from_raw(child.id() as i32)
    }

    /// The terminal comes back when this is dropped.
    pub struct Loan {
        terminal: File,
        /// A client that we give up on may have turned echo off.
        settings: Termios,
        _turn: MutexGuard<'static, ()>,
    }

    impl Loan {
        /// In a background job, the kernel stops us here until the user brings the job forward.
        pub fn to(child: &Child) -> Option<Self> {
            let turn = TERMINAL.lock().unwrap_or_else(PoisonError::into_inner);
            let terminal = File::open("/dev/tty").ok_or_log("open /dev/tty for the client")?;
            tcsetpgrp(&terminal, group(child)).ok_or_log("lend the terminal to the client")?;
            Some(Self { settings: tcgetattr(&terminal).ok()?, terminal, _turn: turn })
        }
    }

    impl Drop for Loan {
        fn drop(&mut self) {
            // We are in the background now, where only a blocked SIGTTOU lets this call through.
            if let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) {
                tcsetpgrp(&self.terminal, getpgrp()).ok_or_log("take the terminal back");
                let _ = tcsetattr(&self.terminal, SetArg::TCSANOW, &self.settings);
                let _ = mask.thread_set_mask();
            }
        }
    }
}

/// A new process group ignores Ctrl-C and can still use the console, at any time.
#[cfg(windows)]
mod platform {
    use std::io::IsTerminal;
    use std::os::windows::process::CommandExt;
    use std::process::{Child, Command, ExitStatus};

    const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;

    pub fn shield_from_ctrl_c(command: &mut Command) {
        command.creation_flags(CREATE_NEW_PROCESS_GROUP);
    }

    pub fn wants_terminal(_: &Child) -> bool {
        std::io::stderr().is_terminal()
    }

    pub fn resume(_: &Child) {}

    pub fn terminate(child: &mut Child) {
        let _ = child.kill();
    }

    pub fn ended_by_ctrl_c(_: ExitStatus) -> bool {
        false
    }

    pub struct Loan;

    impl Loan {
        pub fn to(_: &Child) -> Option<Self> {
            Some(Self)
        }
    }
}
