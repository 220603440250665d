//! Finds tracepoints. On most systems only root may look.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use farprof_log::Logged;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::procfs::read_text;

/// Where tracefs keeps its events, if this user may read it.
pub fn events_directory() -> Option<&'static Path> {
    let places = ["/sys/kernel/tracing/events", "/sys/kernel/debug/tracing/events"];
    places.into_iter().map(Path::new).find(|place| place.is_dir()).or_else(|| Some(&OWN_MOUNT.as_ref()?.0))
}

/// For a target that has not mounted tracefs. It is attached nowhere, and ends with this process.
static OWN_MOUNT: LazyLock<Option<(PathBuf, OwnedFd)>> = LazyLock::new(|| {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC).ok_or_log("open tracefs")?;
    fsconfig_create(&context).ok_or_log("create tracefs")?;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
        .ok_or_log("mount tracefs")?;
    Some((format!("/proc/self/fd/{}/events", mount.as_raw_fd()).into(), mount))
});

/// Where a field lies in the raw data of a tracepoint's samples.
pub fn field_offset(events: &Path, name: &str, field: &str) -> Option<usize> {
    let format = read_text(events.join(name.replace(':', "/")).join("format"))?;
    let (_, rest) = format.split_once(&format!(" {field};\toffset:"))?;
    rest.split(';').next()?.parse().ok()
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
