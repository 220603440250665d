//! How much more memory this process could have.

use std::path::Path;
use std::sync::LazyLock;

use crate::procfs::{field, read_text};

/// What the machine has free, or less if a control group of either version allows less.
pub fn free_memory() -> Option<u64> {
    under(Path::new("/"))
}

/// What was free when this process first asked, if that is as little as on a small board. Each of the agent's
/// larger uses of memory then keeps to a share of it.
pub fn scarce_memory() -> Option<u64> {
    const SCARCE: u64 = 192 << 20;
    static FREE: LazyLock<Option<u64>> = LazyLock::new(free_memory);
    FREE.filter(|free| *free < SCARCE)
}

/// How often to halve the limits on tables, which are set for a machine with gigabytes.
pub fn table_halvings() -> u32 {
    if scarce_memory().is_some() { 4 } else { 0 }
}

fn under(root: &Path) -> Option<u64> {
    let machine = read_text(root.join("proc/meminfo"))?;
    let bytes = |key| Some(field(&machine, key)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10);
    // Kernels before 3.14 make no estimate.
    let mut free = bytes("MemAvailable").or_else(|| Some(bytes("MemFree")? + bytes("Cached")?))?;
    for line in read_text(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let Some((controllers, group)) = line.split_once(':').and_then(|line| line.1.split_once(":/")) else {
            continue;
        };
        // The page cache is left out of what is used, since it gives way.
        let (mount, limit, used) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max", "anon "),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ")
            }
            _ => continue,
        };
        // A container may have its own group at the mount's top, whatever the path says.
        let rooms = Path::new(group).ancestors().filter_map(|group| {
            let read = |name| read_text(root.join(mount).join(group).join(name));
            let used: u64 =
                read("memory.stat")?.lines().find_map(|line| line.strip_prefix(used))?.parse().ok()?;
            Some(read(limit)?.parse::<u64>().ok()?.saturating_sub(used))
        });
        free = rooms.fold(free, u64::min);
    }
    Some(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   1000 kB\n")].iter().chain(files)
        {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        under(root.path())
    }

    #[test]
    fn the_tightest_of_the_machine_and_the_groups_counts() {
        assert_eq!(free_with(&[]), Some(1_024_000));
        assert_eq!(free_with(&[("proc/meminfo", "MemFree: 1 kB\nCached: 2 kB\n")]), Some(3072));
        let second_version = [
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/b/memory.stat", "anon 100\n"),
            ("sys/fs/cgroup/a/memory.max", "5000\n"),
            ("sys/fs/cgroup/a/memory.stat", "anon 1000\nfile 3000\n"),
        ];
        assert_eq!(free_with(&second_version), Some(4000));
        let first_version_in_a_container = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/1\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 10\ntotal_rss 2000\ntotal_rss_huge 0\n"),
        ];
        assert_eq!(free_with(&first_version_in_a_container), Some(7000));
    }
}
