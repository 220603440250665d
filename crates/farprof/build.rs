//! Builds the static agent for each architecture with a nested cargo, and lists them for `embedded.rs`.
//!
//! `FARPROF_AGENTS` is `native`, `all` or `none`. Unset, it means every architecture that can be had.
//! `FARPROF_PREBUILT_AGENTS` names a directory of `farprof-agent-ARCH` files to take instead.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use lzma_rust2::{CheckType, XzOptions, XzWriter};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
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
        _ if watched_variable("CLIPPY_ARGS").is_some() => Vec::new(),
        Some("none") => Vec::new(),
        Some("native") => ARCHITECTURES.into_iter().filter(|name| host.starts_with(name)).collect(),
        Some("all") | None => ARCHITECTURES.into(),
        Some(other) => bail!("FARPROF_AGENTS is {other:?}: use native, all or none"),
    };
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (mut entries, mut gpu_libraries) = (String::new(), String::new());
    for architecture in wanted {
        let toolchain = Toolchain::find(architecture, &host);
        let agent = match prebuilt(architecture) {
            Some(agent) => agent,
            None => match &toolchain {
                Some(toolchain) => toolchain.build_agent()?,
                None => {
                    let missing = format!(
                        "no agent for {architecture}: run `rustup target add {architecture}-unknown-linux-musl` \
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
        if let Some(toolchain) = toolchain {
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
    rustc: PathBuf,
    target: String,
    linker: Option<String>,
}

impl Toolchain {
    /// glibc comes first, for its faster allocator. musl needs no C toolchain, so it serves any host.
    fn find(architecture: &str, host: &str) -> Option<Self> {
        let own = PathBuf::from(env::var_os("RUSTC")?);
        let [musl, gnu] = ["musl", "gnu"].map(|libc| format!("{architecture}-unknown-linux-{libc}"));
        let cross_gcc = (gnu != host).then(|| format!("{architecture}-linux-gnu-gcc"));
        // Where `cargo xtask setup` puts a compiler when rustup cannot add the target.
        let spare = env::home_dir().unwrap_or_default().join(".cache/farprof-dev").join(architecture);
        let candidates = [
            Self { rustc: own.clone(), linker: cross_gcc.clone(), target: gnu.clone() },
            Self { rustc: spare.join("bin/rustc"), linker: cross_gcc, target: gnu },
            Self { rustc: own, linker: (musl != host).then(|| "rust-lld".into()), target: musl },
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
        let gcc = self.target.ends_with("gnu").then(|| self.linker.as_deref().unwrap_or("cc"));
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

    fn build_agent(&self) -> Result<PathBuf> {
        let mut variables = Vec::new();
        for name in LIBRARIES {
            variables.push((format!("FARPROF_LIBRARY_{name}"), self.build_library(name)?));
        }
        let profile = if is_release() { "agent" } else { "agent-dev" };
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
        let directory = nested_builds()?.join(package).join(&self.target);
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
