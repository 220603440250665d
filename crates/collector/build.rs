//! Takes in the libraries that the host's build script has built for this agent. An agent that is
//! built by itself, as for a check, has empty ones.

use std::path::PathBuf;
use std::{env, fs, io};

const LIBRARIES: [&str; 3] = ["preload", "itt", "hpc"];

fn main() -> io::Result<()> {
    for name in LIBRARIES {
        let variable = format!("FARPROF_LIBRARY_{name}");
        println!("cargo::rerun-if-env-changed={variable}");
        let path = env::var(variable).inspect(|path| println!("cargo::rerun-if-changed={path}"));
        let bytes = path.map_or(Ok(Vec::new()), fs::read)?;
        fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join(name), bytes)?;
    }
    Ok(())
}
