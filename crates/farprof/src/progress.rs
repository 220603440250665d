//! Tells the user of each step that takes over a second.
//!
//! It prints whole lines and never moves the cursor: prompts and the program share the terminal.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use farprof_remote::Progress;

use crate::terminal::say;

const PATIENCE: Duration = Duration::from_secs(1);
/// The least time between two lines about one step.
const REPEAT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct SlowSteps {
    step: Option<&'static str>,
    detail: String,
    /// When to print the step, if it has news.
    due: Option<Instant>,
    printed: Option<Instant>,
}

impl SlowSteps {
    /// Call this with the current step on every change, and at [`Self::due`].
    pub fn update(&mut self, step: Option<&'static str>, detail: String) {
        let now = Instant::now();
        if step != self.step {
            (self.step, self.due, self.printed) = (step, step.map(|_| now + PATIENCE), None);
        } else if detail != self.detail && self.due.is_none() {
            self.due = self.printed.map(|printed| printed + REPEAT);
        }
        self.detail = detail;
        if let (Some(step), Some(_)) = (step, self.due.take_if(|due| *due <= now)) {
            say(format_args!("{step} {}...", self.detail));
            self.printed = Some(now);
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}

/// The words for a step of connecting, before and after the target's name.
pub fn connecting(progress: &Progress) -> (Option<&'static str>, String) {
    match progress {
        Progress::LoggingIn => (Some("connecting to"), String::new()),
        Progress::Uploading { done, total } => {
            (Some("sending the agent to"), format!(" ({} of {} kB)", done / 1000, total / 1000))
        }
        Progress::Starting => (Some("starting the agent on"), String::new()),
        Progress::Prompting | Progress::Notice(_) => (None, String::new()),
    }
}

/// For a connection whose steps are not shown.
pub fn only_notices(progress: Progress) {
    if let Progress::Notice(line) = progress {
        say(line);
    }
}

/// Runs `work`, which blocks, and reports the steps that it names.
pub fn while_slow<T>(work: impl FnOnce(&dyn Fn(Option<&'static str>, String)) -> T) -> T {
    let (sender, changes) = channel();
    std::thread::spawn(move || {
        let (mut steps, mut current) = (SlowSteps::default(), (None, String::new()));
        loop {
            let wait = steps.due().map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match changes.recv_timeout(wait) {
                Ok(change) => current = change,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            steps.update(current.0, current.1.clone());
        }
    });
    work(&|step, detail| drop(sender.send((step, detail))))
}
