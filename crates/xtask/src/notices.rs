//! The licences of everything that is linked into a release: crates, Rust's library and the C library.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use farprof_testkit::output;
use serde::Deserialize;

use crate::command;
use crate::setup::{AARCH64, BOARDS};

/// The host, the agent, and the libraries that the agent carries.
const SHIPPED: [&str; 4] = ["farprof", "farprof-agent", "farprof-preload", "farprof-itt"];
const X86_64: &str = "x86_64-unknown-linux-gnu";
const RULE: &str = "================================================================================";

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    /// Our own crates have none.
    source: Option<String>,
    license: Option<String>,
    authors: Vec<String>,
    manifest_path: PathBuf,
}

pub fn write(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    fs::write(directory.join("crates.txt"), crates()?)?;
    fs::write(directory.join("c-library.txt"), c_library()?)?;
    let rust = Path::new(output(&mut command("rustc --print=sysroot")).trim()).join("share/doc/rust");
    fs::copy(rust.join("COPYRIGHT-library.html"), directory.join("rust-library.html"))
        .with_context(|| format!("cannot copy the notices of Rust's library from {}", rust.display()))?;
    Ok(())
}

/// The source packages of the static C libraries, as Debian's `Built-Using` field lists them.
pub fn c_library_sources() -> String {
    let field = |format: &str, package: &str| {
        output(command("dpkg-query --show --showformat").args([format, package]))
    };
    let native = field("${source:Package} (= ${source:Version})", "libc6-dev");
    let cross =
        ["arm64", "armhf", "riscv64"].map(|name| field("${Built-Using}", &format!("libc6-dev-{name}-cross")));
    let all = cross
        .iter()
        .flat_map(|sources| sources.split(", "))
        .chain([native.as_str()])
        .filter(|source| source.starts_with("glibc "));
    Vec::from_iter(BTreeSet::from_iter(all)).join(", ")
}

fn c_library() -> Result<String> {
    let mut text = format!(include_str!("../package/c-library.txt"), sources = c_library_sources());
    for file in ["/usr/share/doc/libc6-dev/copyright", "/usr/share/common-licenses/LGPL-2.1"] {
        let terms = fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
        text += &format!("\n{RULE}\n\n{terms}");
    }
    Ok(text)
}

/// Each distinct text once, under the crates that it covers.
fn crates() -> Result<String> {
    let mut covered = BTreeMap::<_, BTreeSet<_>>::new();
    for linked in linked_crates()? {
        let license = linked.license.as_deref().with_context(|| format!("{} has no licence", linked.name))?;
        let mut texts = Vec::new();
        let directory = linked.manifest_path.parent().context("a manifest has a directory")?;
        read_notices(directory, &mut texts)?;
        if texts.is_empty() {
            texts = standard_texts(license, &linked.authors, directory)?;
        }
        for text in texts {
            covered
                .entry(text)
                .or_default()
                .insert(format!("{} {} ({license})\n", linked.name, linked.version));
        }
    }
    let sections = covered.into_iter().map(|(text, crates)| (String::from_iter(crates), text));
    let sections = BTreeSet::from_iter(sections).into_iter();
    Ok(sections.map(|(crates, text)| format!("{RULE}\n{crates}{RULE}\n\n{text}\n\n")).collect())
}

fn linked_crates() -> Result<Vec<Crate>> {
    let targets = [X86_64, AARCH64].into_iter().chain(BOARDS.map(|(_, target)| target));
    let each = |option: &str| String::from_iter(targets.clone().map(|target| format!(" {option}={target}")));
    // Unlike `cargo metadata`, this leaves out what only tests, macros and build scripts use.
    let tree = output(&mut command(&format!(
        "cargo tree --locked --edges=normal,no-proc-macro --prefix=none{} -p {}",
        each("--target"),
        SHIPPED.join(" -p ")
    )));
    let linked: BTreeSet<Vec<_>> = tree.lines().map(|line| line.split(' ').take(2).collect()).collect();
    let Metadata { mut packages } = serde_json::from_str(&output(&mut command(&format!(
        "cargo metadata --locked --format-version=1{}",
        each("--filter-platform")
    ))))?;
    packages
        .retain(|it| it.source.is_some() && linked.contains(&vec![&it.name, &*format!("v{}", it.version)]));
    Ok(packages)
}

/// Looks at every depth, since a crate may carry code that has terms of its own.
fn read_notices(directory: &Path, texts: &mut Vec<String>) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if entry.file_type()?.is_dir() {
            read_notices(&entry.path(), texts)?;
        } else if ["licen", "copying", "copyright", "notice"].iter().any(|start| name.starts_with(start)) {
            texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).trim_end().replace("\r\n", "\n"));
        }
    }
    Ok(())
}

/// For a crate that names its licence, but was published without the text.
fn standard_texts(license: &str, authors: &[String], directory: &Path) -> Result<Vec<String>> {
    let source = fs::read_to_string(directory.join("src/lib.rs")).unwrap_or_default();
    let claims = source.lines().filter_map(|line| Some(line[line.find("Copyright")?..].to_owned()));
    let holders =
        Vec::from_iter(claims.chain(authors.iter().map(|author| format!("By {author}")))).join("\n");
    let expression = spdx::Expression::parse_mode(license, spdx::ParseMode::LAX)?;
    let licences = expression.requirements().filter_map(|requirement| requirement.req.license.id());
    Ok(licences.map(|id| format!("{holders}\n\n{}", id.text().trim_end())).collect())
}
