//! Takes in the libraries that the host's build script has built for this agent. An agent that is
//! built by itself, as for a check, has empty ones.

use std::path::PathBuf;
use std::{env, fs, io};

const LIBRARIES: [&str; 4] = ["preload", "narrow_preload", "itt", "hpc"];

fn main() -> io::Result<()> {
    // The architectures that have the code for patching, BPF, and the libraries of hpc and gpu.
    println!("cargo::rustc-check-cfg=cfg(full_port)");
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|name| ["aarch64", "x86_64"].contains(&&*name)) {
        println!("cargo::rustc-cfg=full_port");
    }
    for name in LIBRARIES {
        let variable = format!("FARPROF_LIBRARY_{name}");
        println!("cargo::rerun-if-env-changed={variable}");
        let path = env::var(variable).inspect(|path| println!("cargo::rerun-if-changed={path}"));
        let bytes = path.map_or(Ok(Vec::new()), fs::read)?;
        fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join(name), bytes)?;
    }
    Ok(())
}
