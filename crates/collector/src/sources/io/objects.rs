//! The names of files, sockets and pipes. Every method spells them alike.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use farprof_log::Logged;
use rustc_hash::FxHashMap;
use rustix::net::{AddressFamily, SocketAddrAny, SocketAddrUnix};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// Of a call that takes no descriptor, or was given one that is not open.
pub const NO_OBJECT: &str = "[no descriptor]";
const KEPT_SOCKETS: usize = 1 << 14;

pub enum Socket<'a> {
    /// The peer's port is zero unless it is connected.
    Internet {
        kind: i32,
        peer: SocketAddr,
        own_port: u16,
    },
    /// Its own address or else its peer's, as `sun_path` has it. Empty if neither has one.
    Unix(&'a [u8]),
    Other,
}

impl Socket<'_> {
    pub fn name(&self, inode: u64) -> String {
        match *self {
            Self::Internet { kind, peer, own_port } => {
                let protocol = match kind {
                    libc::SOCK_STREAM => "tcp",
                    libc::SOCK_DGRAM => "udp",
                    _ => "ip",
                };
                match SocketAddr::new(IpAddr::to_canonical(&peer.ip()), peer.port()) {
                    peer if peer.port() != 0 => format!("{protocol}:{peer}"),
                    _ if own_port != 0 => format!("{protocol}:[any peer of port {own_port}]"),
                    _ => format!("{protocol}:[any peer]"),
                }
            }
            Self::Unix([]) => format!("unix:[{inode}]"),
            Self::Unix([0, name @ ..]) => {
                format!("unix:@{}", String::from_utf8_lossy(name).trim_end_matches('\0'))
            }
            Self::Unix(path) => {
                format!("unix:{}", String::from_utf8_lossy(path).split('\0').next().unwrap_or(""))
            }
            Self::Other => format!("socket:[{inode}]"),
        }
    }
}

/// A file keeps its name once it has been deleted.
pub fn file_name(path: &[u8]) -> Rc<str> {
    String::from_utf8_lossy(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

/// Names the descriptors of a thread that is stopped.
#[derive(Default)]
pub struct Descriptors {
    /// By inode. Only those whose peer cannot change.
    sockets: FxHashMap<u64, Rc<str>>,
}

impl Descriptors {
    pub fn name(&mut self, pid: u32, tid: u32, number: i32) -> Rc<str> {
        let link = match rustix::fs::readlink(format!("/proc/{tid}/fd/{number}"), Vec::new()) {
            Ok(link) => link,
            Err(rustix::io::Errno::NOENT) => return NO_OBJECT.into(),
            Err(_) => return format!("fd {number} in pid {pid}").into(),
        };
        let inode = link
            .to_str()
            .ok()
            .and_then(|link| link.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok());
        let Some(inode) = inode else { return file_name(link.to_bytes()) };
        if let Some(known) = self.sockets.get(&inode) {
            return known.clone();
        }
        let (name, is_final) = borrow(pid, number)
            .and_then(|socket| describe(&socket, inode))
            .unwrap_or_else(|| (Socket::Other.name(inode), true));
        if self.sockets.len() >= KEPT_SOCKETS {
            self.sockets.clear();
        }
        let name = Rc::<str>::from(name);
        self.sockets.extend(is_final.then(|| (inode, name.clone())));
        name
    }
}

/// It needs Linux 5.6.
fn borrow(pid: u32, number: i32) -> Option<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok_or_log("open a pidfd")?;
    pidfd_getfd(process, number, PidfdGetfdFlags::empty()).ok_or_log("copy a socket's descriptor")
}

/// Also says whether the name will stay.
fn describe(socket: &OwnedFd, inode: u64) -> Option<(String, bool)> {
    let (own, peer) =
        (rustix::net::getsockname(socket).ok()?, rustix::net::getpeername(socket).ok().flatten());
    let kind = rustix::net::sockopt::socket_type(socket).ok()?.as_raw() as i32;
    let is_final = kind != libc::SOCK_DGRAM && peer.is_some();
    if own.address_family() == AddressFamily::UNIX {
        let path = |address: SocketAddrAny| {
            let address = SocketAddrUnix::try_from(address).ok()?;
            let hidden =
                address.abstract_name().filter(|name| !name.is_empty()).map(|name| [&[0], name].concat());
            hidden.or(address.path_bytes().filter(|path| !path.is_empty()).map(<[u8]>::to_vec))
        };
        let path = path(own).or_else(|| path(peer?)).unwrap_or_default();
        return Some((Socket::Unix(&path).name(inode), is_final));
    }
    let own = SocketAddr::try_from(own).ok()?;
    let peer = peer.and_then(|peer| peer.try_into().ok()).unwrap_or(SocketAddr::new(own.ip(), 0));
    Some((Socket::Internet { kind, peer, own_port: own.port() }.name(inode), is_final))
}
