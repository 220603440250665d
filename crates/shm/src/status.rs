//! Reads the calling thread's `status` file, with no system call that a loader does not make too.

use linux_raw_sys::general::{__NR_close, __NR_openat, __NR_read, AT_FDCWD, O_CLOEXEC};

use crate::kernel::call_ungated;

/// The number on each of the lines that start with these keys.
fn numbers<const N: usize>(keys: [&[u8]; N]) -> [Option<u32>; N] {
    let mut found = [None; N];
    // Linux 3.10 has only the second.
    let file = [c"/proc/thread-self/status", c"/proc/self/status"].into_iter().find_map(|path| {
        // SAFETY: the path ends with a zero.
        unsafe { call_ungated(__NR_openat, [AT_FDCWD as usize, path.as_ptr() as usize, O_CLOEXEC as usize]) }
            .ok()
    });
    let Some(file) = file else { return found };
    // Only the start of each line is kept, since the list of groups has no bound.
    let (mut buffer, mut line, mut column) = ([0_u8; 1024], [0_u8; 32], 0);
    while let Ok(length @ 1..) =
        // SAFETY: `buffer` is valid for its length.
        unsafe { call_ungated(__NR_read, [file, buffer.as_mut_ptr() as usize, buffer.len()]) }
    {
        for &byte in &buffer[..length] {
            if byte == b'\n' {
                for (key, number) in keys.iter().zip(&mut found) {
                    if let Some(rest) = line[..column].strip_prefix(*key) {
                        *number = str::from_utf8(rest.strip_suffix(b"kB").unwrap_or(rest).trim_ascii())
                            .ok()
                            .and_then(|text| text.parse().ok());
                    }
                }
                column = 0;
            } else if column < line.len() {
                line[column] = byte;
                column += 1;
            }
        }
    }
    // SAFETY: the descriptor is ours.
    let _ = unsafe { call_ungated(__NR_close, [file]) };
    found
}

/// How many seccomp filters the thread has. Before Linux 5.9 any number of them counts as one.
pub fn seccomp_filters() -> u32 {
    let [mode, filters] = numbers([b"Seccomp:", b"Seccomp_filters:"]);
    filters.unwrap_or(u32::from(mode.is_some_and(|mode| mode != 0)))
}

/// The bytes of all mappings.
pub fn address_space() -> Option<usize> {
    numbers([b"VmSize:"])[0].map(|kibibytes| (kibibytes as usize) << 10)
}

pub fn threads() -> Option<u32> {
    numbers([b"Threads:"])[0]
}
