//! An agent that the host carries.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Clone, Copy)]
pub struct Agent {
    /// See [`architecture_of`].
    pub architecture: &'static str,
    /// A hash of the executable, which names it in the target's cache.
    pub hash: u64,
    /// The executable's length and CRC-32, which every copy is checked against.
    pub size: u64,
    pub checksum: u32,
    pub xz: &'static [u8],
}

/// The best that the target can unpack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    Xz,
    Gzip,
    Plain,
}

/// What `uname -m` prints where that is not the agent's name. `armv8l` is a 64-bit kernel under `linux32`.
const OTHER_MACHINES: [(&str, &str); 2] = [("armv7l", "armv7"), ("armv8l", "aarch64")];

/// The name of the agent for a machine whose `uname -m` prints this.
pub fn architecture_of(machine: &str) -> &str {
    OTHER_MACHINES.iter().find(|other| other.0 == machine).map_or(machine, |other| other.1)
}

impl Agent {
    /// What `uname -m` prints on the machines that it runs on.
    pub(crate) fn machines(&self) -> impl Iterator<Item = &'static str> {
        let others = OTHER_MACHINES.into_iter().filter(|other| other.1 == self.architecture);
        others.map(|other| other.0).chain([self.architecture])
    }

    pub(crate) fn packed(&self, packing: Packing) -> io::Result<Cow<'static, [u8]>> {
        Ok(match packing {
            Packing::Xz => self.xz.into(),
            Packing::Gzip => {
                let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
                gzip.write_all(&self.executable()?)?;
                gzip.finish()?.into()
            }
            Packing::Plain => self.executable()?.into(),
        })
    }

    pub fn executable(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        lzma_rust2::XzReader::new(self.xz, false).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} agent {:016x}", self.architecture, self.hash)
    }
}
