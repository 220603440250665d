//! The launched program and all its descendants. As a subreaper, the supervisor loses none of them.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use farprof_log::{Logged, info};
use farprof_sys::{children, signals};
use farprof_wire::collector::Usage;
use farprof_wire::{Doubt, Note};
use rustix::process::{Pid, Signal};

/// How long a program has to end by itself, once it is asked to.
pub const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ProcessTree {
    /// The program, until it is reaped.
    pub pid: Option<u32>,
    /// The supervisor's other child, which is no member.
    pub collector: Option<u32>,
    /// The process group that a local program shares with farprof and the supervisor.
    terminal_group: Option<u32>,
    /// Of the members that have been reaped.
    pub usage: Usage,
    /// Set while some that we have asked to end still run.
    kill_at: Option<Instant>,
    killed: bool,
}

impl ProcessTree {
    pub fn new(terminal_group: Option<u32>) -> Self {
        Self { terminal_group, ..Self::default() }
    }

    /// Whether a Ctrl-C at the terminal has reached the program directly.
    pub fn had_ctrl_c(&self) -> bool {
        self.terminal_group.is_some() && signals::is_pending(libc::SIGINT)
    }

    /// Whether there is nobody left to wait for.
    pub fn is_gone(&self) -> bool {
        self.pid.is_none() && self.kill_at.is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.kill_at
    }

    /// Gives the program's status, if it is among those that have ended.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        let mut ended = None;
        while let Some(child) = children::reap() {
            if self.collector.take_if(|collector| *collector == child.pid).is_none() {
                self.usage = self.usage.plus(child.usage);
            }
            ended = ended.or(self.pid.take_if(|pid| *pid == child.pid).map(|_| child.status));
        }
        // A process may have forked just before it was killed.
        if self.kill_at.is_some() && !self.signal_all(self.killed.then_some(Signal::KILL)) {
            self.kill_at = None;
        }
        ended
    }

    /// Asks every member to end. Those that stay are killed at the deadline.
    pub fn end(&mut self, signal: Signal) {
        info!("sending signal {} to the program and its descendants", signal.as_raw());
        self.kill_at = self.signal_all(Some(signal)).then(|| Instant::now() + GRACE);
        self.killed = signal == Signal::KILL;
    }

    /// A member that is another user's, or stuck in the kernel, is given up with a note.
    pub fn meet_deadline(&mut self) -> Option<Note> {
        self.kill_at.take_if(|at| *at <= Instant::now())?;
        if !self.killed {
            self.end(Signal::KILL);
            return None;
        }
        self.pid = None;
        let text = format!("farprof could not end {}.", self.survivors()?);
        Some(Note { doubt: Doubt::Nothing, text })
    }

    /// Names the members that still run.
    pub fn survivors(&self) -> Option<String> {
        let found = children::descendants(self.collector);
        let (first, others) = found.split_first()?;
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        Some(format!("{} (pid {}){others}", first.name, first.pid))
    }

    /// Says whether any member runs.
    fn signal_all(&self, signal: Option<Signal>) -> bool {
        let spared = self.terminal_group.filter(|_| signal == Some(Signal::INT) && self.had_ctrl_c());
        let found = children::descendants(self.collector);
        for process in found.iter().filter(|process| Some(process.group) != spared) {
            if let Some((pid, signal)) = Pid::from_raw(process.pid as i32).zip(signal) {
                // A stopped process would not act on the signal.
                for signal in [signal, Signal::CONT] {
                    rustix::process::kill_process(pid, signal)
                        .ok_or_log(format_args!("signal pid {}", process.pid));
                }
            }
        }
        !found.is_empty()
    }
}
