//! An agent that the host carries.

use std::fmt;
use std::io::{self, Read};

#[derive(Clone, Copy)]
pub struct Agent {
    /// As `uname -m` prints it.
    pub architecture: &'static str,
    /// A hash of the executable, which names it in the target's cache.
    pub hash: u64,
    /// The executable's length and CRC-32, which every copy is checked against.
    pub size: u64,
    pub checksum: u32,
    pub gzip: &'static [u8],
}

impl Agent {
    pub fn executable(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(self.gzip).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} agent {:016x}", self.architecture, self.hash)
    }
}
