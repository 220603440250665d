//! Names an open file while it is still open: BPF copies what it is, and the collector spells that.

use std::io;
use std::net::{IpAddr, SocketAddr};

use farprof_sys::bpf::{Code, Helper, Value, Variable};

use super::super::objects::Socket;
use super::maps::name;
use super::program::{Program, mix, scratch};

/// Directories and mounts. A path that is deeper, or longer than its room, loses its start.
const MAX_STEPS: i64 = 40;
const MAX_PART_BYTES: i64 = 256;
const SOCKET_PATH_BYTES: i64 = 108;
/// From `magic.h`.
const PIPES: u64 = 0x5049_5045;
const ANONYMOUS_INODES: u64 = 0x0904_1934;

pub struct Naming<'a> {
    program: &'a Program<'a>,
    file: [i64; 4],
    inode: [i64; 4],
    dentry: [i64; 3],
    mount: [i64; 4],
    socket: [i64; 2],
    common: [i64; 3],
    /// A kernel may be built without these families, or with them as modules.
    ipv6: Option<[i64; 1]>,
    unix: Option<[i64; 4]>,
}

impl<'a> Naming<'a> {
    pub fn new(program: &'a Program<'a>) -> io::Result<Self> {
        Ok(Self {
            program,
            file: program.offsets([
                "file.f_path.dentry",
                "file.f_path.mnt",
                "file.f_inode",
                "file.private_data",
            ])?,
            inode: program.offsets(["inode.i_mode", "inode.i_ino", "inode.i_sb", "super_block.s_magic"])?,
            dentry: program.offsets(["dentry.d_parent", "dentry.d_name.hash_len", "dentry.d_name.name"])?,
            mount: program.offsets([
                "mount.mnt",
                "mount.mnt.mnt_root",
                "mount.mnt_parent",
                "mount.mnt_mountpoint",
            ])?,
            socket: program.offsets(["socket.sk", "socket.type"])?,
            common: program.offsets([
                "sock_common.skc_family",
                "sock_common.skc_daddr",
                "sock_common.skc_portpair",
            ])?,
            ipv6: program.offsets(["sock_common.skc_v6_daddr"]).ok(),
            unix: program
                .offsets(["unix_sock.addr", "unix_sock.peer", "unix_address.len", "unix_address.name"])
                .ok(),
        })
    }

    fn name(&self) -> Value {
        self.program.at(scratch::NAME)
    }

    /// Gives the object's hash, or zero for no file, and sees that its name is in the map. That of `named` is.
    pub fn identify(&self, code: &mut Code, file: Variable, named: Value) -> Variable {
        let ([f_dentry, _, f_inode, f_private], [i_mode, i_ino, i_sb, s_magic]) = (self.file, self.inode);
        let ([d_parent, d_hash, _], [sk, _], [_, address, ports]) = (self.dentry, self.socket, self.common);
        let id = code.variable(0);
        code.block(|code, end| {
            code.jump_if(file.is(0), end);
            let (dentry, inode) = (code.read(file + f_dentry, 8), code.read(file + f_inode, 8));
            let (mode, number) = (code.read(inode + i_mode, 2), code.read(inode + i_ino, 8));
            let is_socket = || (mode & i64::from(libc::S_IFMT)).is(i64::from(libc::S_IFSOCK));
            // Addresses and inode numbers are reused, a file can be renamed, and a socket can change its peer.
            let [first, second] = code.array([dentry + d_parent, dentry + d_hash]);
            code.when(is_socket(), |code| {
                let sock = code.follow(file, &[f_private, sk]);
                code.set(first, sock + address);
                code.set(second, sock + ports);
            });
            let marks = [code.read(first.into(), 4), code.read(second.into(), 4)];
            [dentry, number, marks[0], marks[1]].into_iter().for_each(|word| mix(code, id, word));
            code.jump_if(id.is(named), end);
            let known = code.lookup(&self.program.maps.names, id);
            code.jump_if(known.is_not(0), end);

            let magic = code.follow(inode, &[i_sb, s_magic]);
            for (word, value) in [(name::MODE, mode), (name::INODE, number), (name::FILE_SYSTEM, magic)] {
                code.store(self.name(), word, value);
            }
            [name::LENGTH, name::IS_WHOLE].into_iter().for_each(|word| code.store(self.name(), word, 0));
            code.block(|code, done| {
                code.when(is_socket(), |code| {
                    self.copy_socket(code, file);
                    code.jump(done);
                });
                self.copy_path(code, file, dentry);
            });
            code.run(
                Helper::Update,
                [(&self.program.maps.names).into(), id.address(), self.name(), 0.into()],
            );
        });
        id
    }

    /// Walks up as the kernel's `d_path` does, to the root of the file's own mount namespace.
    fn copy_path(&self, code: &mut Code, file: Variable, dentry: Variable) {
        let ([d_parent, _, d_name], [within, root, parent, point]) = (self.dentry, self.mount);
        let mount = code.read(file + self.file[1], 8);
        code.set(mount, mount - within);
        code.repeat(MAX_STEPS, |code, _, end| {
            let end_if_same = |code: &mut Code, above: Variable, own: Variable| {
                code.when(above.is(own), |code| {
                    code.store(self.name(), name::IS_WHOLE, 1);
                    code.jump(end);
                });
            };
            code.block(|code, next| {
                let top = code.read(mount + root, 8);
                code.when(dentry.is(top), |code| {
                    let (above, below) = (code.read(mount + parent, 8), code.read(mount + point, 8));
                    end_if_same(code, above, mount);
                    code.set(mount, above);
                    code.set(dentry, below);
                    code.jump(next);
                });
                // The length stays in the scratch memory, so that the verifier sees each step as the same.
                let length = || self.name().word(name::LENGTH);
                let (text, place) = (code.read(dentry + d_name, 8), self.name() + 8 * name::TEXT as i64);
                let copied = code.call(
                    Helper::ReadKernelText,
                    [place + (length() & 511), MAX_PART_BYTES.into(), text.into()],
                );
                code.jump_if(copied.is_negative(), end);
                code.jump_if((length() + copied).exceeds(name::TEXT_BYTES as i64), end);
                code.store(self.name(), name::LENGTH, length() + copied);
                let above = code.read(dentry + d_parent, 8);
                end_if_same(code, above, dentry);
                code.set(dentry, above);
            });
        });
    }

    fn copy_socket(&self, code: &mut Code, file: Variable) {
        let ([sk, kind], [family, ipv4, ports]) = (self.socket, self.common);
        let socket = code.read(file + self.file[3], 8);
        let sock = code.read(socket + sk, 8);
        let copy = |code: &mut Code, word: usize, bytes: i64, from: Value| {
            code.store(self.name(), word, 0);
            code.run(Helper::ReadKernel, [self.name() + 8 * word as i64, bytes.into(), from]);
        };
        copy(code, name::FAMILY, 2, sock + family);
        copy(code, name::TYPE, 2, socket + kind);
        copy(code, name::PORTS, 4, sock + ports);
        copy(code, name::ADDRESS, 4, sock + ipv4);
        let is = |family: i32| self.name().word(name::FAMILY).is(i64::from(family));
        code.when(is(libc::AF_INET6), |code| match self.ipv6 {
            Some([ipv6]) => copy(code, name::ADDRESS, 16, sock + ipv6),
            None => code.store(self.name(), name::FAMILY, 0),
        });
        let Some([own, peer, length, text]) = self.unix else { return };
        code.when(is(libc::AF_UNIX), |code| {
            let address = code.read(sock + own, 8);
            code.when(address.is(0), |code| {
                let of_peer = code.follow(sock, &[peer, own]);
                code.set(address, of_peer);
            });
            // The length and the name both start with the family's two bytes.
            copy(code, name::LENGTH, 4, address + length);
            copy(code, name::ADDRESS, SOCKET_PATH_BYTES, address + (text + 2));
        });
    }
}

/// The name of what the map holds.
pub fn spell(words: &[u64; name::WORDS]) -> String {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let (inode, length) = (words[name::INODE], words[name::LENGTH] as usize);
    if words[name::MODE] as u32 & libc::S_IFMT == libc::S_IFSOCK {
        let (address, ports) = (&bytes[8 * name::ADDRESS..], words[name::PORTS]);
        let internet = |ip: Option<IpAddr>| Socket::Internet {
            kind: words[name::TYPE] as i32,
            peer: SocketAddr::new(ip.unwrap_or([0; 4].into()), u16::from_be(ports as u16)),
            own_port: (ports >> 16) as u16,
        };
        let socket = match words[name::FAMILY] as i32 {
            libc::AF_INET => internet(address.first_chunk::<4>().map(|ip| (*ip).into())),
            libc::AF_INET6 => internet(address.first_chunk::<16>().map(|ip| (*ip).into())),
            libc::AF_UNIX => {
                Socket::Unix(&address[..length.saturating_sub(2).min(SOCKET_PATH_BYTES as usize)])
            }
            _ => Socket::Other,
        };
        return socket.name(inode);
    }
    let parts = bytes[8 * name::TEXT..][..length.min(name::TEXT_BYTES)].rsplit(|byte| *byte == 0);
    let parts: Vec<_> = parts.filter(|part| !part.is_empty()).map(String::from_utf8_lossy).collect();
    match words[name::FILE_SYSTEM] {
        PIPES => format!("pipe:[{inode}]"),
        ANONYMOUS_INODES => format!("anon_inode:{}", parts.concat()),
        _ => format!("{}/{}", if words[name::IS_WHOLE] == 0 { "…" } else { "" }, parts.join("/")),
    }
}
