//! What the sources share whose data comes from a library inside the program: the library's file,
//! and the shared memory that it writes to.

pub mod identity;
pub mod join;
pub mod libraries;
pub mod merge;
pub mod process;
mod python;
pub mod stacks;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use farprof_shm::{Shared, status};
use farprof_sys::procfs;
use farprof_wire::collector::LoginUser;
use rustix::event::{EventfdFlags, eventfd};

/// Lets another thread wake the loop.
#[derive(Clone)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// It fails only if the descriptor is readable already.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether the process has more seccomp filters than we have.
pub fn has_own_filter(pid: u32) -> bool {
    let status = procfs::status(pid);
    let number = |key| procfs::field(&status, key)?.parse::<u32>().ok();
    let filters = number("Seccomp_filters").or(number("Seccomp").map(|mode| mode.min(1)));
    filters.is_some_and(|filters| filters > status::seccomp_filters())
}

/// Makes a segment of shared memory, and returns what `open` makes of it, with its address for the program.
///
/// Each segment has a thread, which runs `listen` for good. Writers wake us through a futex, which
/// `poll` cannot wait for. And they learn of our death from that thread's robust futex list.
pub fn serve_segment<T: Clone + Send + 'static>(
    user: LoginUser,
    open: impl FnOnce(&'static Shared) -> T + Send + 'static,
    listen: impl FnOnce(T) + Send + 'static,
) -> Result<(T, String)> {
    let (send, started) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let made = farprof_sys::shared::create(user.uid, user.gid, fastrand::u64(..));
        let made = made.map(|(shared, address)| (open(shared), address));
        let own = made.as_ref().ok().map(|(own, _)| own.clone());
        if let (Ok(()), Some(own)) = (send.send(made), own) {
            listen(own);
        }
    })?;
    started.recv()?.context("the target refuses System V shared memory")
}

/// Wakes the loop each time that a writer rings, for good.
pub fn listen(shared: &Shared, waker: &Waker) {
    loop {
        if shared.wait_for_bell(std::time::Duration::from_secs(60)) {
            waker.wake();
        }
    }
}

/// A segment for heap shims, with its address.
pub fn serve_shim(user: LoginUser, waker: Waker) -> Result<(&'static Shared, String)> {
    serve_segment(user, |shared| shared, move |shared| listen(shared, &waker))
}
