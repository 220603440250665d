//! Installs what the tests need, and is quick when nothing is missing.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use farprof_testkit::{PYTHON_MINORS, cache_directory, go_prefix, output, python_prefix};

use crate::{as_root, command, run};

pub const WINDOWS: &str = "x86_64-pc-windows-msvc";
const AARCH64: &str = "aarch64-unknown-linux-gnu";
/// conda-forge has aarch64's standard library for this version, the oldest that the project supports.
const SPARE_RUST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");

/// Directories with a package-lock.json.
const NPM_PROJECTS: &[&str] = &["crates/web"];

pub fn install_missing() -> Result<()> {
    debian_packages()?;
    // The build script looks for a spare compiler in this directory.
    let spare = cache_directory().join("aarch64");
    add_rust_target(AARCH64, &spare, &format!("rust={SPARE_RUST} rust-std-{AARCH64}={SPARE_RUST}"))?;
    add_rust_target(
        WINDOWS,
        &windows_sysroot(),
        &format!("--no-deps rust-std-{WINDOWS}={}", rust_version()),
    )?;
    consumers(&cache_directory().join("consumers"))?;
    // CentOS 7's C library, which the heap shim must load under.
    let old_glibc = cache_directory().join("glibc-2.17");
    if !old_glibc.exists() {
        conda_packages(&old_glibc, "--no-deps sysroot_linux-64=2.17")?;
    }
    for minor in PYTHON_MINORS.filter(|minor| !python_prefix(*minor).exists()) {
        conda_packages(&python_prefix(minor), &format!("--no-deps python=3.{minor} libzlib"))?;
    }
    if !go_prefix().exists() {
        conda_packages(&go_prefix(), "--no-deps go-nocgo go")?;
    }
    farprof_testkit::itt::rust_program();
    farprof_testkit::itt::python_package();
    NPM_PROJECTS.iter().try_for_each(|project| npm_packages(Path::new(project)))
}

fn debian_packages() -> Result<()> {
    let lines = include_str!("../debian-packages.txt").lines();
    let wanted = lines.flat_map(|line| line.split('#').next().unwrap_or(line).split_whitespace());
    // Debian's npm conflicts with a Node.js from elsewhere, which brings its own.
    let wanted = wanted.chain(command("npm --version").output().is_err().then_some("npm"));
    let query =
        Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status} ${Package}\n"]).output();
    let query = query
        .context("the tests need Debian 12, with crates/xtask/debian-packages.txt; a container will do")?;
    let known = String::from_utf8_lossy(&query.stdout);
    let installed: Vec<_> = known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    let missing: Vec<_> = wanted.filter(|package| !installed.contains(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let apt = format!("{} DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300", as_root());
    // One unreachable source need not be one that we use.
    run(&mut command(&format!("{apt} update"))).unwrap_or_else(|error| eprintln!("{error}"));
    // The tests run sshd themselves. Installing it must not open a port on this machine.
    let keep_off = "/etc/ssh/sshd_not_to_be_run";
    if missing.contains(&"openssh-server") {
        run(command(as_root()).args(["install", "-D", "-m644", "/dev/null", keep_off]))?;
    }
    run(command(&format!("{apt} install --yes --no-install-recommends")).args(missing))
}

/// Gets a target's standard library from rustup, or else conda-forge's `packages` into `prefix`.
fn add_rust_target(target: &str, prefix: &Path, packages: &str) -> Result<()> {
    if rustc_has(target) || prefix.join("lib/rustlib").join(target).is_dir() {
        return Ok(());
    }
    if run(command("rustup target add").arg(target).env("RUSTUP_MAX_RETRIES", "0")).is_ok() {
        return Ok(());
    }
    ensure!(
        command("micromamba --version").output().is_ok(),
        "cannot get Rust's standard library for {target}\nInstall Rust with rustup, or install micromamba."
    );
    conda_packages(prefix, packages)
}

fn conda_packages(prefix: &Path, packages: &str) -> Result<()> {
    let create =
        format!("micromamba create --yes --quiet --override-channels --channel conda-forge {packages}");
    run(command(&create).arg("--prefix").arg(prefix))
}

/// The programs that read the exports. pprof comes last, so it stands for all of them.
fn consumers(prefix: &Path) -> Result<()> {
    let pprof = prefix.join("bin/pprof");
    if pprof.exists() {
        return Ok(());
    }
    conda_packages(prefix, "duckdb-cli=1.5 nodejs=24")?;
    let install = "install --global --no-audit --no-fund @firefox-devtools/profiler-cli@0.10.0 --prefix";
    run(farprof_testkit::consumer("npm").args(install.split(' ')).arg(prefix))?;
    // Debian has only its source.
    let mut go = command("go build -o");
    go.envs([("GO111MODULE", "off"), ("GOPATH", "/usr/share/gocode"), ("CGO_ENABLED", "0")]);
    run(go.arg(pprof).arg("github.com/google/pprof"))
}

fn npm_packages(project: &Path) -> Result<()> {
    let modified = |file: &str| project.join(file).metadata().and_then(|file| file.modified()).ok();
    if modified("package-lock.json") > modified("node_modules/.package-lock.json") {
        run(command("npm ci --no-audit --no-fund").current_dir(project))?;
    }
    Ok(())
}

pub fn rustc_has(target: &str) -> bool {
    Path::new(output(command("rustc --print=target-libdir --target").arg(target)).trim()).is_dir()
}

/// Holds Windows' standard library when rustup could not add it. It must match the compiler.
pub fn windows_sysroot() -> PathBuf {
    cache_directory().join(format!("windows-{}", rust_version()))
}

fn rust_version() -> String {
    output(&mut command("rustc --version")).split(' ').nth(1).unwrap_or_default().into()
}
