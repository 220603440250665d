//! Intel's own ITT bindings, for tests and benchmarks.

use std::path::PathBuf;
use std::process::Command;

use crate::{cache_directory, output};

const PYTHON_PACKAGE: &str = "ittapi==1.2.2";
/// Debian's, which the wheel must suit.
pub const PYTHON: &str = "/usr/bin/python3";

/// Builds the fixture that uses the `ittapi` crate, unless it is up to date.
pub fn rust_program() -> PathBuf {
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/../farprof/tests/fixtures/itt/Cargo.toml");
    let built = cache_directory().join("itt-fixture");
    output(
        Command::new(env!("CARGO"))
            .args(["build", "--release", "--locked", "--manifest-path", manifest])
            .arg("--target-dir")
            .arg(&built),
    );
    built.join("release/instrumented")
}

/// Installs the PyPI package, unless it is there, and gives the directory for `PYTHONPATH`.
pub fn python_package() -> PathBuf {
    let directory = cache_directory().join(PYTHON_PACKAGE);
    if !directory.join("ittapi").is_dir() {
        let options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.11", "--target"];
        output(
            Command::new("python3")
                .args(["-m", "pip", "install", PYTHON_PACKAGE])
                .args(options)
                .arg(&directory),
        );
    }
    directory
}
