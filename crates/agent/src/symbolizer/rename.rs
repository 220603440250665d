//! Serves `farprof finalize --target`, with the symbolizer's priority and limits.

use std::fs::File;

use farprof_symbols::{Places, Renamer};
use farprof_wire::collector::Naming;
use farprof_wire::fence::Fenced;
use farprof_wire::link;

/// Answers the host's tasks until it closes the link.
pub fn rename(naming: &Naming, from_host: &File, to_host: &File) -> anyhow::Result<()> {
    let mut renamer = Renamer::new(Places::on_target(naming, super::process::restrain()));
    while let Ok(task) = link::receive(from_host) {
        link::send(Fenced(to_host), &renamer.perform(task))?;
    }
    Ok(())
}
