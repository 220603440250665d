//! What the collector and the symbolizer say over their socket. Each request but `Start` and `Add`
//! is answered, up to `Done`, before the next is sent.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use farprof_symbols::Depth;
use farprof_wire::collector::Naming;
use farprof_wire::{Module, ModuleId, SealedChunk, SourceSpan};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    Start(Naming),
    /// The module's file follows, then its process's root. `depth` is less than `Lines` after
    /// the module has killed a symbolizer.
    Add {
        id: ModuleId,
        module: Module,
        depth: Depth,
        death: Option<Death>,
        stamp: Option<Stamp>,
    },
    Name {
        segment: u32,
        modules: Vec<Batch>,
    },
    /// Embeds the hot functions of the segment, which has ended, and closes the `forgotten` modules.
    EndSegment {
        forgotten: Vec<ModuleId>,
    },
}

/// Why a symbolizer ended while it read a module.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Death {
    /// From outside, as by the OOM killer.
    Killed,
    Stuck,
    /// It also does so at its own memory limit.
    Crashed,
}

impl Death {
    /// `what` is the part of the module that was left out.
    pub fn explanation(self, what: &str) -> String {
        match self {
            Self::Killed => format!(
                "Its {what} was left out, since the process that read it was killed: the target may be short of memory."
            ),
            Self::Stuck => format!("Its {what} was left out, since reading it took too long on the target."),
            Self::Crashed => format!(
                "Its {what} is damaged, or needs more memory than naming may take on the target, so it was left out."
            ),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub module: ModuleId,
    /// In the order in which they were met.
    pub new_addresses: Vec<u64>,
    pub leaves: Vec<u64>,
    /// Of hot functions that the module interprets.
    pub sources: Vec<SourceSpan>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// If the symbolizer dies now, this module is to blame.
    Reading(ModuleId),
    Chunk(SealedChunk),
    Done,
}

/// A file's size and time of writing. If they change, it may have been overwritten in place.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(u64, i64, i64);

impl Stamp {
    pub fn of(file: &File) -> Option<Self> {
        file.metadata().ok().map(|about| Self(about.size(), about.mtime(), about.mtime_nsec()))
    }
}

pub fn send_file(socket: &UnixStream, file: Option<&File>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (file, mut control) = (file.map(File::as_fd), SendAncillaryBuffer::new(&mut space));
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    rustix::io::retry_on_intr(|| {
        net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

pub fn receive_file(socket: &UnixStream) -> io::Result<Option<File>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())
    })?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
        _ => None,
    }))
}
