//! Makes the segment that preloaded libraries write to.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use farprof_shm::{Address, HEADER_BYTES, SEGMENT_BYTES, Shared, kernel, status};
use rustix::mm::{MapFlags, ProtFlags};

fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

/// Makes a segment that only this user and root may join, and gives it with its address. It
/// stays mapped, and counts as open until it is closed or the calling thread ends.
pub fn create(uid: u32, gid: u32, token: u64) -> io::Result<(&'static Shared, String)> {
    // SAFETY: the kernel picks a free place, and all zeros is a valid `Shared` and `shmid_ds`.
    let (id, shared) = unsafe {
        let flags = libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600;
        let id = checked(libc::shmget(libc::IPC_PRIVATE, SEGMENT_BYTES, flags))?;
        let start = libc::shmat(id, std::ptr::null(), 0);
        let attached = checked(if start as isize == -1 { -1 } else { 0 });
        // Linux lets others join a removed segment for as long as it has a user.
        checked(libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut())).and(attached)?;
        let mut rights: libc::shmid_ds = std::mem::zeroed();
        (rights.shm_perm.uid, rights.shm_perm.gid, rights.shm_perm.mode) = (uid, gid, 0o600);
        checked(libc::shmctl(id, libc::IPC_SET, &mut rights))?;
        (id, Shared::attached_at(start as usize, HEADER_BYTES))
    };
    shared.token.store(token, Relaxed);
    hold_open(shared)?;
    Ok((shared, Address { id: id as usize, token, filters: status::seccomp_filters() }.to_string()))
}

/// As [`create`], out of an empty file in memory. The caller is to write its token last.
pub fn adopt(file: &File) -> io::Result<&'static Shared> {
    file.set_len(SEGMENT_BYTES as u64)?;
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a free place, and all zeros is a valid `Shared`.
    let shared = unsafe {
        let start =
            rustix::mm::mmap(std::ptr::null_mut(), SEGMENT_BYTES, protection, MapFlags::SHARED, file, 0)?;
        Shared::attached_at(start as usize, HEADER_BYTES)
    };
    hold_open(shared).map(|()| shared)
}

/// Closes and unmaps a segment.
///
/// # Safety
/// It is not used again.
pub unsafe fn give_up(shared: &'static Shared) {
    shared.close();
    let start = std::ptr::from_ref(shared) as usize;
    // SAFETY: as the caller says.
    unsafe { kernel::unmap(start..start + HEADER_BYTES) }
}

/// A thread can hold only one segment open.
fn hold_open(shared: &'static Shared) -> io::Result<()> {
    if let Some(free) = crate::scarce_memory() {
        // The 16 large lanes then take at most a 32nd.
        shared.limit_lanes((free / 512) as usize);
    }
    shared.collector.store(rustix::thread::gettid().as_raw_pid() as u32, Relaxed);

    // A robust list's head is its first entry, the way from an entry to its futex, and a null.
    // Our one entry follows it, and leads back to it. No robust mutex of glibc's is in use here.
    let list = Box::leak(Box::new([0_usize; 4]));
    let (head, entry) = (list.as_ptr() as usize, &raw const list[3] as usize);
    *list = [entry, (shared.collector.as_ptr() as usize).wrapping_sub(entry), 0, head];
    // SAFETY: the list is never freed, and the kernel checks the futex.
    checked(unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()) } as i32)
        .map(drop)
}
