//! Builds the static agent for each architecture with a nested cargo, and lists them for `embedded.rs`.
//!
//! `FARPROF_AGENTS` is `all`, `none`, or a list such as `native,armv7`. Unset, it means every architecture that can be had.
//! `FARPROF_PREBUILT_AGENTS` names a directory of `farprof-agent-ARCH` files to take instead.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use lzma_rust2::{CheckType, XzOptions, XzWriter};

struct Architecture {
    name: &'static str,
    /// Rust's targets for it are `CPU-unknown-linux-LIBC` and then the ABI. Debian's gcc is `GCC-linux-gnu` and the ABI.
    cpu: &'static str,
    abi: &'static str,
    gcc: &'static str,
    /// Whether it has the libraries of hpc and gpu.
    is_full_port: bool,
}

const ARMV7: Architecture =
    Architecture { name: "armv7", cpu: "armv7", abi: "eabihf", gcc: "arm", is_full_port: false };
const ARCHITECTURES: [Architecture; 4] = [
    Architecture { name: "x86_64", cpu: "x86_64", abi: "", gcc: "x86_64", is_full_port: true },
    Architecture { name: "aarch64", cpu: "aarch64", abi: "", gcc: "aarch64", is_full_port: true },
    ARMV7,
    Architecture { name: "riscv64", cpu: "riscv64gc", abi: "", gcc: "riscv64", is_full_port: false },
];
/// Relocations and unwind tables would add a twentieth to the first upload, and a panic aborts.
const AGENT_FLAGS: [&str; 3] =
    ["-Ctarget-feature=+crt-static", "-Crelocation-model=static", "-Cforce-unwind-tables=no"];
/// The libraries that the agent carries, to be loaded into programs. Each is the package `farprof-NAME`.
const LIBRARIES: [&str; 3] = ["preload", "itt", "hpc"];
/// They link against no C library, so that their imports have no version and any of them will do.
const LIBRARY_FLAGS: [&str; 4] =
    ["-Ctarget-feature=-crt-static", "-Cforce-unwind-tables=yes", "-Clink-arg=-nostdlib", "-Clink-arg=-znow"];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let host = env::var("HOST")?;
    let choice = watched_variable("FARPROF_AGENTS");
    let wanted: Vec<_> = match choice.as_deref() {
        // Clippy links nothing, so it need not wait for an agent.
        _ if is_clippy() => Vec::new(),
        Some("none") => Vec::new(),
        Some("all") | None => ARCHITECTURES.iter().collect(),
        Some(list) => {
            let is_named =
                |it: &Architecture, word| word == it.name || word == "native" && host.starts_with(it.cpu);
            if !list.split(',').all(|word| word == "native" || ARCHITECTURES.iter().any(|it| it.name == word))
            {
                bail!(
                    "FARPROF_AGENTS is {list:?}: use all, none, or some of native,x86_64,aarch64,armv7,riscv64"
                );
            }
            ARCHITECTURES.iter().filter(|it| list.split(',').any(|word| is_named(it, word))).collect()
        }
    };
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (mut entries, mut gpu_libraries) = (String::new(), String::new());
    for wanted @ &Architecture { name: architecture, cpu, abi, .. } in wanted {
        let toolchain = Toolchain::find(wanted, &host);
        let agent = match prebuilt(architecture) {
            Some(agent) => agent,
            None => match &toolchain {
                Some(toolchain) => toolchain.build_agent(&host)?,
                None => {
                    let missing = format!(
                        "no agent for {architecture}: run `rustup target add {cpu}-unknown-linux-musl{abi}` \
                         or `cargo xtask setup`, then build with FARPROF_AGENTS=all"
                    );
                    let is_this_machine = host.starts_with(architecture) && host.contains("linux");
                    ensure!(choice.is_none() && !is_this_machine, missing);
                    println!("cargo::warning={missing}");
                    continue;
                }
            },
        };
        entries += &pack(architecture, &agent, &out)?;
        // The host carries this one, and sends it only with the analysis that needs it.
        if let Some(toolchain) = toolchain.filter(|_| wanted.is_full_port) {
            let library = out.join(format!("gpu-{architecture}"));
            fs::copy(toolchain.build_library("gpu")?, &library)?;
            gpu_libraries += &format!("({architecture:?}, include_bytes!({library:?})),");
        }
    }
    fs::write(out.join("gpu_libraries.rs"), format!("&[{gpu_libraries}]"))?;
    Ok(fs::write(out.join("agents.rs"), format!("&[{entries}]"))?)
}

fn watched_variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_clippy() -> bool {
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    env::var_os("CLIPPY_ARGS").is_some()
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

fn is_release() -> bool {
    env::var("PROFILE").is_ok_and(|profile| profile == "release")
}

fn prebuilt(architecture: &str) -> Option<PathBuf> {
    let directory = PathBuf::from(watched_variable("FARPROF_PREBUILT_AGENTS")?);
    watch(&directory);
    Some(directory.join(format!("farprof-agent-{architecture}"))).filter(|path| path.exists())
}

/// Compresses the agent into `out`, and returns its `Agent` expression.
fn pack(architecture: &str, agent: &Path, out: &Path) -> Result<String> {
    let bytes = fs::read(agent).with_context(|| format!("cannot read {}", agent.display()))?;
    // BusyBox's xzcat knows no other check, and no filters.
    let mut options = XzOptions::with_preset(if is_release() { 6 } else { 0 });
    options.set_check_sum_type(CheckType::Crc32);
    let mut xz = XzWriter::new(Vec::new(), options)?;
    xz.write_all(&bytes)?;
    let packed = out.join(format!("agent-{architecture}.xz"));
    fs::write(&packed, xz.finish()?)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    let (hash, size, checksum) = (hasher.finish(), bytes.len(), crc32fast::hash(&bytes));
    Ok(format!(
        "Agent {{ architecture: {architecture:?}, hash: {hash}, size: {size}, checksum: {checksum}, \
         xz: include_bytes!({packed:?}) }},"
    ))
}

struct Toolchain {
    architecture: &'static Architecture,
    rustc: PathBuf,
    target: String,
    linker: Option<String>,
}

impl Toolchain {
    /// glibc comes first, for its faster allocator. musl needs no C toolchain, so it serves any host.
    fn find(architecture: &'static Architecture, host: &str) -> Option<Self> {
        let own = PathBuf::from(env::var_os("RUSTC")?);
        let Architecture { name, cpu, abi, gcc, .. } = architecture;
        let [musl, gnu] = ["musl", "gnu"].map(|libc| format!("{cpu}-unknown-linux-{libc}{abi}"));
        let cross_gcc = (gnu != host).then(|| format!("{gcc}-linux-gnu{abi}-gcc"));
        // Where `cargo xtask setup` puts a compiler when rustup cannot add the target.
        let spare = env::home_dir().unwrap_or_default().join(".cache/farprof-dev").join(name);
        let candidates = [
            Self { architecture, rustc: own.clone(), linker: cross_gcc.clone(), target: gnu.clone() },
            Self { architecture, rustc: spare.join("bin/rustc"), linker: cross_gcc, target: gnu },
            Self {
                architecture,
                rustc: own,
                linker: (musl != host).then(|| "rust-lld".into()),
                target: musl,
            },
        ];
        candidates.into_iter().find(Self::is_installed)
    }

    fn is_installed(&self) -> bool {
        let prints_a_path = |command: &mut Command| {
            command
                .output()
                .is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).exists())
        };
        let has_std = prints_a_path(Command::new(&self.rustc).args([
            "--print=target-libdir",
            "--target",
            &self.target,
        ]));
        let gcc = self.target.contains("-gnu").then(|| self.linker.as_deref().unwrap_or("cc"));
        has_std && gcc.is_none_or(|gcc| prints_a_path(Command::new(gcc).arg("-print-file-name=libc.a")))
    }

    /// Always optimised: a library runs on the program's stack, and in its time.
    fn build_library(&self, name: &str) -> Result<PathBuf> {
        self.build(
            &format!("farprof-{name}"),
            &format!("libfarprof_{name}.so"),
            "library",
            &LIBRARY_FLAGS,
            &[],
        )
    }

    fn build_agent(&self, host: &str) -> Result<PathBuf> {
        let mut variables = Vec::new();
        for name in LIBRARIES.into_iter().filter(|name| self.architecture.is_full_port || *name != "hpc") {
            variables.push((format!("FARPROF_LIBRARY_{name}"), self.build_library(name)?));
        }
        // Many boards run 32-bit programs on a 64-bit kernel.
        if let Some(narrow) = Self::find(&ARMV7, host).filter(|_| self.architecture.name == "aarch64") {
            variables.push(("FARPROF_LIBRARY_narrow_preload".into(), narrow.build_library("preload")?));
        }
        let profile = match is_release() {
            true => "agent",
            false if host.starts_with(self.architecture.cpu) => "agent-dev",
            false => "agent-dev-small",
        };
        self.build("farprof-agent", "farprof-agent", profile, &AGENT_FLAGS, &variables)
    }

    /// Builds `package`, with `variables` in its environment, and returns the path of its `file`.
    fn build(
        &self,
        package: &str,
        file: &str,
        profile: &str,
        flags: &[&str],
        variables: &[(String, PathBuf)],
    ) -> Result<PathBuf> {
        let manifest = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
        let workspace = manifest.ancestors().nth(2).context("the crate is outside its workspace")?;
        // All targets share one, and so their macros and build scripts.
        let directory = nested_builds()?.join(package).join(env::var("HOST")?);
        let linker = self.linker.iter().map(|linker| format!("-Clinker={linker}"));
        let flags: Vec<_> = flags.iter().map(|&flag| flag.into()).chain(linker).collect();

        let mut cargo = Command::new(env::var("CARGO")?);
        cargo
            .args(["build", "--locked", "--package", package, "--profile", profile, "--target", &self.target])
            .current_dir(workspace)
            .env("RUSTC", &self.rustc)
            .env("CARGO_TARGET_DIR", &directory)
            .env("CARGO_BUILD_BUILD_DIR", &directory)
            // This outranks the user's flags, whose `target-cpu=native` would not suit the target.
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .envs(variables.iter().cloned())
            .stdout(std::io::stderr());
        if self.rustc != Path::new(&env::var("RUSTC")?) {
            // conda's rustc would link build scripts with a compiler that is not on the PATH.
            let host = env::var("HOST")?.to_uppercase().replace('-', "_");
            cargo.env(format!("CARGO_TARGET_{host}_LINKER"), "cc");
        }
        ensure!(cargo.status()?.success(), "cannot build {package} for {}", self.target);

        let artefact = directory.join(&self.target).join(profile).join(file);
        watch_sources(&artefact.with_extension("d"), workspace)?;
        Ok(artefact)
    }
}

/// The outer cargo locks its own directory. This one, beside `build/`, outlives each OUT_DIR.
fn nested_builds() -> Result<PathBuf> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    Ok(out.ancestors().nth(3).unwrap_or(&out).join("nested"))
}

/// Watches the files in cargo's dependency list, and the manifests above them.
fn watch_sources(list: &Path, workspace: &Path) -> Result<()> {
    let list = fs::read_to_string(list)?.replace("\\ ", "\0");
    for source in list.split_whitespace().skip(1) {
        let source = workspace.join(source.replace('\0', " "));
        // What this run built is newer than its start, and would cause another.
        if source.starts_with(nested_builds()?) {
            continue;
        }
        watch(&source);
        let directories = source.ancestors().take_while(|directory| directory.starts_with(workspace));
        let manifests = directories.map(|directory| directory.join("Cargo.toml"));
        manifests.filter(|manifest| manifest.exists()).for_each(|manifest| watch(&manifest));
    }
    watch(&workspace.join("Cargo.lock"));
    Ok(())
}
