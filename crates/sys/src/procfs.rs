//! Reads /proc and /sys. A task may end at any moment, so most answers are optional.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use farprof_log::Logged;

/// A small file's text, trimmed.
#[track_caller]
pub fn read_text(path: impl AsRef<Path>) -> Option<String> {
    let bytes = fs::read(&path).ok_or_log(format_args!("read {}", path.as_ref().display()))?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// The value on the first line of the form `key: value` or `key=value`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_start().strip_prefix([':', '='])?.trim()))
}

/// Empty if it cannot be read. Sorted so that `node2` comes before `node10`.
pub fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn numbered_entries(directory: &str) -> Vec<u32> {
    let entries =
        fs::read_dir(directory).logged(format_args!("list {directory}")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Whether our pids are those that tracepoints and BPF see.
pub fn is_in_first_pid_namespace() -> bool {
    const FIRST: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid").map_or(FIRST, |file| std::os::unix::fs::MetadataExt::ino(&file))
        == FIRST
}

pub fn pids() -> Vec<u32> {
    numbered_entries("/proc")
}

/// When a process started, in seconds since 1970.
pub fn start_time(pid: u32) -> Option<f64> {
    let ticks: u64 = stat_field(format!("/proc/{pid}/stat"), 22)?;
    let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let age = uptime.tv_sec as f64 + uptime.tv_nsec as f64 / 1e9
        - ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    Some(crate::clock::unix() as f64 / 1e9 - age)
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub fn thread_name(pid: u32, tid: u32) -> Option<String> {
    read_text(format!("/proc/{pid}/task/{tid}/comm"))
}

/// The fields of a `stat` file from the state on. The name before them may hold anything.
pub fn stat_fields(stat: &[u8]) -> impl Iterator<Item = &[u8]> {
    let after_name = stat.iter().rposition(|byte| *byte == b')').and_then(|end| stat.get(end + 2..));
    after_name.unwrap_or_default().split(|byte| *byte == b' ')
}

/// The letter of a thread's state, such as `R`.
pub fn thread_state(pid: u32, tid: u32) -> Option<u8> {
    stat_fields(&fs::read(format!("/proc/{pid}/task/{tid}/stat")).ok()?).next()?.first().copied()
}

pub fn parent_of(pid: u32) -> Option<u32> {
    stat_field(format!("/proc/{pid}/stat"), 4)
}

/// The `status` file of a process or a thread, for [`field`]. Empty if the task has gone.
pub fn status(id: u32) -> String {
    read_text(format!("/proc/{id}/status")).unwrap_or_default()
}

/// The process that a thread belongs to.
pub fn process_of(tid: u32) -> Option<u32> {
    field(&status(tid), "Tgid")?.parse().ok()
}

/// One field of a `stat` file, from the third on, as proc(5) numbers them.
pub fn stat_field<T: std::str::FromStr>(path: impl AsRef<Path>, number: usize) -> Option<T> {
    str::from_utf8(stat_fields(&fs::read(path).ok()?).nth(number.checked_sub(3)?)?).ok()?.parse().ok()
}

/// A list such as `0-3,8`.
pub fn parse_cpu_list(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

pub fn online_cpus() -> Vec<u32> {
    let listed = read_text("/sys/devices/system/cpu/online").map(|list| parse_cpu_list(&list));
    // A minimal container may have no /sys.
    listed.unwrap_or_else(|| {
        let stat = read_text("/proc/stat").unwrap_or_default();
        stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split(' ').next()?.parse().ok()).collect()
    })
}

/// One line of a `maps` file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mapping<'a> {
    pub start: u64,
    pub end: u64,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub offset: u64,
    pub inode: u64,
    pub path: &'a [u8],
}

/// A process's directory stops working once its first thread has ended, but the others' do not.
pub fn live_directory(pid: u32) -> String {
    let own = format!("/proc/{pid}");
    let works = |directory: &String| fs::read_link(format!("{directory}/root")).is_ok();
    if works(&own) {
        return own;
    }
    threads(pid).into_iter().map(|tid| format!("/proc/{tid}")).find(works).unwrap_or(own)
}

pub fn read_maps(pid: u32) -> io::Result<Vec<u8>> {
    fs::read(format!("{}/maps", live_directory(pid))).logged(format_args!("read the mappings of pid {pid}"))
}

pub fn parse_maps(maps: &[u8]) -> impl Iterator<Item = Mapping<'_>> {
    maps.split(|byte| *byte == b'\n').filter_map(|line| {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let ((start, end), permissions) = (text()?.split_once('-')?, text()?);
        let (offset, _device, inode) = (text()?, text()?, text()?);
        let hex = |text| u64::from_str_radix(text, 16).ok();
        Some(Mapping {
            start: hex(start)?,
            end: hex(end)?,
            readable: permissions.contains('r'),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            offset: hex(offset)?,
            inode: inode.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spaces_and_bytes() {
        let maps =
            b"1000-3000 r-xp 00002000 fe:00 77      /a b/\xff (deleted)\n3000-4000 rw-p 00000000 00:00 0 \n";
        let found: Vec<_> =
            parse_maps(maps).map(|map| (map.end, map.executable, map.offset, map.inode, map.path)).collect();
        assert_eq!(
            found,
            [(0x3000, true, 0x2000, 77, &b"/a b/\xff (deleted)"[..]), (0x4000, false, 0, 0, b"")]
        );
    }

    #[test]
    fn a_name_cannot_pass_for_the_state() {
        assert_eq!(stat_fields(b"7 (a) R (b) S 1 7").next(), Some(&b"S"[..]));
    }

    #[test]
    fn cpu_lists_may_have_holes() {
        assert_eq!(parse_cpu_list("0-2,8,10-11"), [0, 1, 2, 8, 10, 11]);
        assert_eq!(parse_cpu_list(""), []);
    }
}
