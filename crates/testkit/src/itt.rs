//! Intel's own ITT bindings, for tests and benchmarks.

use std::path::PathBuf;
use std::process::Command;

use crate::{cache_directory, output, pypi_package};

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

/// The directory of the PyPI package, for `PYTHONPATH`.
pub fn python_package() -> PathBuf {
    pypi_package("ittapi==1.2.2")
}
