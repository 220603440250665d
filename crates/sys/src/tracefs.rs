//! Finds tracepoints. On most systems only root may look.

use std::fs;
use std::path::Path;

use crate::procfs::read_text;

/// Where tracefs keeps its events, if it is mounted and this user may read it.
pub fn events_directory() -> Option<&'static Path> {
    let places = ["/sys/kernel/tracing/events", "/sys/kernel/debug/tracing/events"];
    places.into_iter().map(Path::new).find(|place| place.is_dir())
}

/// The `config` of a tracepoint such as `sched:sched_switch`.
pub fn event_id(events: &Path, name: &str) -> Option<u64> {
    let (system, event) = name.split_once(':').filter(|_| !name.contains('/'))?;
    read_text(events.join(system).join(event).join("id"))?.parse().ok()
}

/// Every tracepoint, as `system:event`.
pub fn event_names(events: &Path) -> Vec<String> {
    let directories = |path: &Path| {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .filter_map(|entry| entry.file_name().into_string().ok())
    };
    directories(events)
        .flat_map(|system| directories(&events.join(&system)).map(move |event| format!("{system}:{event}")))
        .collect()
}
