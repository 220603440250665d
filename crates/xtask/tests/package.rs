//! Packs the farprof that the other tests run, and uses both packages as an ordinary user.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use farprof_testkit::output;

const NOBODY: u32 = 65534;

#[test]
fn both_packages_profile_for_an_ordinary_user_and_carry_their_notices() {
    let xtask = Path::new(env!("CARGO_BIN_EXE_xtask"));
    let farprof = xtask.with_file_name("farprof");
    assert!(farprof.exists(), "run this with `cargo xtask test`, which builds farprof with its agents");
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    chown(directory, Some(NOBODY), None).unwrap();
    let mut package = Command::new(xtask);
    package.args(["package", "--farprof"]).arg(farprof).arg("--output").arg(directory);
    output(package.env("DPKG_DEB_COMPRESSOR_TYPE", "none"));

    let shell = |script: &str| {
        let mut shell = Command::new("bash");
        shell.args(["-euc", script]).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", directory);
        output(shell.current_dir(directory).uid(NOBODY).gid(NOBODY))
    };
    shell("tar -xf farprof-*.tar.gz && dpkg-deb --extract farprof_*.deb .");
    let control = shell("dpkg-deb --field farprof_*.deb");
    assert!(
        control.contains("Depends: libc6 (>= ") && control.contains("Built-Using: glibc (= "),
        "{control}"
    );

    for prefix in ["farprof-*-linux", "usr"] {
        let has = |script: &str, phrases: &[&str]| {
            let text = shell(&format!("cd {prefix}; PATH=$PWD/bin:$PATH; {script}"));
            phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "`{script}` gave no {phrase:?}"));
        };
        has("farprof collect -q -- sh -c 'seq 1000000 | gzip >/dev/null'; farprof report modules", &["gzip"]);
        has("farprof agent --arch aarch64 -o agent; readelf -h agent", &["AArch64"]);
        has("farprof agent --arch armv7l -o arm; readelf -h arm", &["ELF32", "hard-float"]);
        has("zcat share/man/man1/farprof-collect.1.gz", &[r"\-\-ssh\-command"]);
        has(
            ". share/bash-completion/completions/farprof; COMP_WORDS=(farprof collect --ssh); COMP_CWORD=2; \
             _farprof farprof --ssh collect; echo $COMPREPLY",
            &["--ssh-command"],
        );
        // Of the host, of the agent alone, with no text of its own, and a NOTICE.
        let crates = ["\nring ", "\nrustix ", "iced project", "Apache Arrow"];
        has("cat share/doc/farprof/third-party/crates.txt", &crates);
        has("cat share/doc/farprof/third-party/c-library.txt", &["glibc (= ", "GNU LESSER GENERAL PUBLIC"]);
    }
}
