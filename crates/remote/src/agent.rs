//! An agent that the host carries.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Clone, Copy)]
pub struct Agent {
    /// As `uname -m` prints it.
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

impl Agent {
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
