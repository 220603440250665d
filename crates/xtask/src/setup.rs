//! Installs what the tests need, and is quick when nothing is missing.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use farprof_testkit::{
    DEBIAN_PYTHON, GREENLET, cache_directory, consumer, go_prefix, output, pypi_package, python_builds,
    python_prefix,
};

use crate::{as_root, command, run};

pub const WINDOWS: &str = "x86_64-pc-windows-msvc";
pub const AARCH64: &str = "aarch64-unknown-linux-gnu";
pub const RISCV64: &str = "riscv64gc-unknown-linux-gnu";
/// Each agent's name and Rust target. Only rustup has these.
pub const BOARDS: [(&str, &str); 2] = [("armv7", "armv7-unknown-linux-gnueabihf"), ("riscv64", RISCV64)];
/// conda-forge has aarch64's standard library for this version, the oldest that the project supports.
const SPARE_RUST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");

const RELEASE_PACKAGES: &str = "dpkg-dev python3-pip gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
    gcc-arm-linux-gnueabihf libc6-dev-armhf-cross gcc-riscv64-linux-gnu libc6-dev-riscv64-cross";
const TEST_PACKAGES: &str = include_str!("../debian-packages.txt");

pub fn install_missing() -> Result<()> {
    debian_packages(&[RELEASE_PACKAGES, TEST_PACKAGES])?;
    aarch64_compiler()?;
    board_compilers()?;
    farprof_testkit::Board::Armv7.files();
    add_rust_target(WINDOWS, &windows_sysroot(), &format!("rust-std-{WINDOWS}={}", rust_version()))?;
    conda_packages(&cargo_deny_prefix(), "--no-deps cargo-deny=0.19")?;
    consumers(&cache_directory().join("consumers"))?;
    trace_engine(&cache_directory().join("trace-engine"))?;
    // CentOS 7's C library, which the heap shim must load under.
    conda_packages(&cache_directory().join("glibc-2.17"), "--no-deps sysroot_linux-64=2.17")?;
    for build in python_builds() {
        let minor = build.trim_end_matches('t');
        let variant = if minor == build { String::new() } else { format!("[build=*_cp3{build}]") };
        conda_packages(&python_prefix(build), &format!("--no-deps python=3.{minor}{variant} libzlib"))?;
    }
    pypi_package(GREENLET);
    pypi_package(farprof_testkit::PMU_TOOLS);
    for version in farprof_testkit::JDK_VERSIONS {
        conda_packages(&farprof_testkit::jdk_prefix(version), &format!("--no-deps openjdk={version}"))?;
    }
    for version in farprof_testkit::NODE_VERSIONS {
        conda_packages(&farprof_testkit::node_prefix(version), &format!("nodejs={version}"))?;
    }
    conda_packages(&farprof_testkit::ruby_prefix(), "ruby=4.0")?;
    conda_packages(&farprof_testkit::php_prefix(), "php=8.5")?;
    conda_packages(&go_prefix(), "--no-deps go-nocgo=1.26 go=1.26")?;
    conda_packages(&farprof_testkit::open_mpi_prefix(), "openmpi=5.0")?;
    for release in farprof_testkit::CUDA_RELEASES {
        farprof_testkit::cuda_headers(release);
    }
    farprof_testkit::itt::rust_program();
    farprof_testkit::itt::python_package();
    npm_packages(Path::new("crates/web"))
}

/// Installs only what builds the agents, and packs them.
pub fn install_for_release() -> Result<()> {
    debian_packages(&[RELEASE_PACKAGES])?;
    aarch64_compiler()?;
    board_compilers()
}

fn board_compilers() -> Result<()> {
    for (name, target) in BOARDS.into_iter().filter(|(_, target)| !rustc_has(target)) {
        run(command("rustup target add").arg(target))
            .with_context(|| format!("the agent for {name} needs Rust's {target}, which only rustup has"))?;
    }
    Ok(())
}

fn aarch64_compiler() -> Result<()> {
    let packages = ["rust", "rust-std-x86_64-unknown-linux-gnu", &format!("rust-std-{AARCH64}")]
        .map(|package| format!("{package}={SPARE_RUST}"));
    // The build script looks for a spare compiler in this directory.
    add_rust_target(AARCH64, &cache_directory().join("aarch64"), &packages.join(" "))
}

fn debian_packages(lists: &[&str]) -> Result<()> {
    let lines = lists.iter().flat_map(|list| list.lines());
    let wanted = lines.flat_map(|line| line.split('#').next().unwrap_or(line).split_whitespace());
    let query =
        Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status} ${Package}\n"]).output();
    let query = query.context("this needs Debian 12; a container will do")?;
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
    let add = || run(command("rustup target add").arg(target).env("RUSTUP_MAX_RETRIES", "0")).is_ok();
    if rustc_has(target) || prefix.exists() || add() && rustc_has(target) {
        return Ok(());
    }
    conda_packages(prefix, &format!("--no-deps {packages}")).with_context(|| {
        format!("neither rustup nor conda-forge gave this Rust's standard library for {target}")
    })
}

pub fn conda_packages(prefix: &Path, packages: &str) -> Result<()> {
    if prefix.exists() {
        return Ok(());
    }
    let mut install = command(&format!("{DEBIAN_PYTHON} crates/xtask/conda.py"));
    install.env("PYTHONPATH", pypi_package("py-rattler==0.30.0"));
    install.env("RATTLER_CACHE_DIR", cache_directory().join("conda-downloads"));
    run(install.arg(prefix).args(packages.split(' ')))
}

pub fn cargo_deny_prefix() -> PathBuf {
    cache_directory().join("cargo-deny")
}

/// The programs that read the exports. pprof comes last, so it stands for all of them.
fn consumers(prefix: &Path) -> Result<()> {
    let pprof = prefix.join("bin/pprof");
    if pprof.exists() {
        return Ok(());
    }
    conda_packages(prefix, "duckdb-cli=1.5 nodejs=24")?;
    let install = "install --global --no-audit --no-fund @firefox-devtools/profiler-cli@0.10.0 --prefix";
    run(consumer("npm").args(install.split(' ')).arg(prefix))?;
    // Debian has only its source.
    let mut go = command("go build -o");
    go.envs([("GO111MODULE", "off"), ("GOPATH", "/usr/share/gocode"), ("CGO_ENABLED", "0")]);
    run(go.arg(pprof).arg("github.com/google/pprof"))
}

/// The library with which Chrome's DevTools reads traces.
fn trace_engine(prefix: &Path) -> Result<()> {
    if prefix.join("node_modules/.package-lock.json").exists() {
        return Ok(());
    }
    let install = "install --no-audit --no-fund @paulirish/trace_engine@0.0.65 --prefix";
    run(consumer("npm").args(install.split(' ')).arg(prefix))
}

fn npm_packages(project: &Path) -> Result<()> {
    let modified = |file: &str| project.join(file).metadata().and_then(|file| file.modified()).ok();
    if modified("package-lock.json") > modified("node_modules/.package-lock.json") {
        run(consumer("npm").args(["ci", "--no-audit", "--no-fund"]).current_dir(project))?;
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
