//! The kernels and C libraries of emulated boards, from Debian's packages for their architectures.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::{Program, cache_directory, output};

/// Each has one core, 128 MB, BusyBox, glibc and musl, a read-only root and 8 MB of /tmp.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Board {
    Armv7,
    /// The same, with a PREEMPT_RT kernel.
    RealTime,
    /// Its kernel and libraries are Debian 13's, since 12 has none.
    Riscv64,
}

impl Board {
    /// Fetches its files, the first time.
    pub fn files(self) -> PathBuf {
        let (name, packages) = match self {
            Self::Armv7 => ("armv7", ["bookworm", "armhf", "linux-image-armmp"]),
            Self::RealTime => ("armv7-rt", ["bookworm", "armhf", "linux-image-rt-armmp"]),
            Self::Riscv64 => ("riscv64", ["trixie", "riscv64", "linux-image-riscv64"]),
        };
        let directory = cache_directory().join(format!("board-{name}"));
        fs::create_dir_all(&directory).unwrap();
        let lock = File::create(directory.join("lock")).unwrap();
        lock.lock().unwrap();
        if !directory.join("done").exists() {
            let script = concat!(include_str!("board.sh"), "touch done");
            output(Command::new("sh").args(["-ec", script, "sh"]).args(packages).current_dir(&directory));
        }
        directory
    }

    /// The host's copy of its root directory, for `--sysroot`.
    pub fn sysroot(self) -> PathBuf {
        self.files().join("root")
    }

    /// What the names of its cross compilers start with.
    pub fn triple(self) -> &'static str {
        if self == Self::Riscv64 { "riscv64-linux-gnu" } else { "arm-linux-gnueabihf" }
    }

    /// The flags that build a C program for it with musl.
    pub fn with_musl(self, program: Program) -> Program {
        program.flags(&format!("-specs {}", self.files().join("musl.specs").display()))
    }

    /// The emulator with its options, and the kernel's name for the console.
    pub(crate) fn emulator(self) -> (&'static str, &'static str) {
        match self {
            Self::Armv7 | Self::RealTime => {
                ("qemu-system-arm -M virt,highmem=off -cpu cortex-a15,pmu=off", "ttyAMA0")
            }
            Self::Riscv64 => ("qemu-system-riscv64 -M virt", "ttyS0"),
        }
    }
}
