//! Serves `farprof finalize --target`, with the symbolizer's priority and limits.

use std::fs::File;

use farprof_log::{Line, Outlet, Process};
use farprof_symbols::{Places, Renamer};
use farprof_wire::collector::Naming;
use farprof_wire::fence::Fenced;
use farprof_wire::link;
use farprof_wire::log::AnswerOrLine;

struct BetweenAnswers(File);

impl Outlet for BetweenAnswers {
    fn send(&self, line: Line) {
        // The next answer reports a broken link.
        let _ = link::send(Fenced(&self.0), &AnswerOrLine::<()>::Line(line));
    }
}

/// Starts the debug log of a supervisor that will [`rename`].
pub fn log_between_answers(to_host: File) {
    farprof_log::start(Process::Supervisor, BetweenAnswers(to_host));
}

/// Answers the host's tasks until it closes the link.
pub fn rename(naming: &Naming, from_host: &File, to_host: &File) -> anyhow::Result<()> {
    let mut renamer = Renamer::new(Places::on_target(naming, super::process::restrain()));
    while let Ok(task) = link::receive(from_host) {
        let answer = renamer.perform(task);
        farprof_log::flush();
        link::send(Fenced(to_host), &AnswerOrLine::Answer(answer))?;
    }
    Ok(())
}
