//! The release archive and the .deb, which hold the same tree.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use farprof_testkit::output;

use crate::{command, notices, setup, target_directory};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOCUMENTS: &str = "share/doc/farprof";
/// Where each shell looks, below a prefix.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/farprof"),
    ("fish", "share/fish/vendor_completions.d/farprof.fish"),
    ("zsh", "share/zsh/vendor-completions/_farprof"),
];

#[derive(clap::Args)]
pub struct Options {
    /// The directory to write to [default: target/package]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Who answers for the .deb, as "NAME <ADDRESS>"
    #[arg(long, default_value = "The farprof authors <unset@example.invalid>")]
    maintainer: String,
    /// Pack this binary, and neither install nor build anything
    #[arg(long, value_name = "PATH")]
    farprof: Option<PathBuf>,
}

pub fn run(options: Options) -> Result<()> {
    let farprof = options.farprof.map_or_else(build, Ok)?;
    let directory = options.output.unwrap_or_else(|| target_directory().join("package"));
    fs::create_dir_all(&directory)?;
    // Those who install it are not its owner.
    rustix::process::umask(0o022.into());
    let work = tempfile::tempdir()?;
    let root = work.path().join("debian/farprof");
    lay_out(&farprof, &root.join("usr"))?;
    for file in [archive(&root, &directory)?, deb(work.path(), &directory, &options.maintainer)?] {
        println!("{}", file.display());
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    setup::install_for_release()?;
    let mut cargo = command("cargo build --locked --release");
    // The notices speak of this machine's C libraries, so the agents must be linked here.
    crate::run(cargo.env("FARPROF_AGENTS", "all").env_remove("FARPROF_PREBUILT_AGENTS"))?;
    Ok(target_directory().join("release/farprof"))
}

fn lay_out(built: &Path, prefix: &Path) -> Result<()> {
    let (farprof, documents) = (prefix.join("bin/farprof"), prefix.join(DOCUMENTS));
    crate::run(command("install -D --strip").args([built, &farprof]))?;
    for (shell, file) in COMPLETIONS {
        write(&prefix.join(file), &output(Command::new(&farprof).args(["completions", shell])))?;
    }
    let pages = prefix.join("share/man/man1");
    crate::run(Command::new(&farprof).arg("man-pages").arg(&pages))?;
    crate::run(command("gzip --best --no-name --recursive").arg(pages))?;
    notices::write(&documents.join("third-party"))?;
    let copy = "cp --recursive --no-preserve=mode README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs";
    crate::run(command(copy).arg(documents))
}

fn archive(root: &Path, directory: &Path) -> Result<PathBuf> {
    let name = format!("farprof-{VERSION}-{}-linux", std::env::consts::ARCH);
    let file = directory.join(format!("{name}.tar.gz"));
    let mut tar =
        command(&format!("tar --sort=name --owner=root:0 --group=root:0 --transform=s/^usr/{name}/"));
    crate::run(tar.arg("-czf").arg(&file).arg("-C").arg(root).arg("usr"))?;
    Ok(file)
}

/// Adds what Debian asks for to the tree in `work`/debian/farprof, where dpkg's tools expect it.
fn deb(work: &Path, directory: &Path, maintainer: &str) -> Result<PathBuf> {
    let root = work.join("debian/farprof");
    let documents = root.join("usr").join(DOCUMENTS);
    let copyright = include_str!("../package/copyright").to_owned() + &fs::read_to_string("LICENSE-MIT")?;
    write(&documents.join("copyright"), &copyright)?;
    let date = output(&mut command("date --rfc-email --utc"));
    let entry = format!("farprof ({VERSION}-1) unstable; urgency=medium\n\n  * See changelog.gz.\n");
    write(&documents.join("changelog.Debian"), &format!("{entry}\n -- {maintainer}  {date}"))?;
    fs::rename(documents.join("CHANGELOG.md"), documents.join("changelog"))?;
    crate::run(command("gzip --best --no-name changelog changelog.Debian").current_dir(documents))?;

    write(&work.join("debian/control"), "")?;
    fs::create_dir(root.join("DEBIAN"))?;
    let libraries = output(command("dpkg-shlibdeps -O debian/farprof/usr/bin/farprof").current_dir(work));
    let size = output(command("du --summarize --apparent-size -k usr").current_dir(&root));
    let architecture = output(&mut command("dpkg --print-architecture"));
    let control = format!(
        include_str!("../package/control"),
        version = VERSION,
        architecture = architecture.trim(),
        maintainer = maintainer,
        kibibytes = size.split('\t').next().unwrap_or_default(),
        libraries = libraries.trim().trim_start_matches("shlibs:Depends="),
        c_library = notices::c_library_sources(),
    );
    write(&root.join("DEBIAN/control"), &control)?;
    write(
        &root.join("DEBIAN/md5sums"),
        &output(command("find usr -type f -exec md5sum {} +").current_dir(&root)),
    )?;
    let file = directory.join(format!("farprof_{VERSION}-1_{}.deb", architecture.trim()));
    crate::run(command("dpkg-deb --root-owner-group --build").args([&root, &file]))?;
    Ok(file)
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(file.parent().context("a file has a directory")?)?;
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}
