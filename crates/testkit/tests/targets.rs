//! Other tests would pass by accident if the test target were not what it claims to be.

use std::path::Path;
use std::process::Command;

use farprof_testkit::{Outcome, SshTarget};

#[test]
fn the_login_is_noisy_and_its_files_are_hidden() {
    let target = SshTarget::builder().refusing(&[(libc::SYS_uname, libc::ENOSYS)]).start();
    let file = target.write("secret", "only here\n");
    let line = format!("{} {} 'cat secret; id -un; uname'", target.ssh_command(), SshTarget::HOST);
    let login =
        Outcome::of(Command::new("sh").args(["-c", &line])).failure(1, &["Authorised", "not implemented"]);
    assert!(login.stdout.contains("Welcome") && login.stdout.ends_with("only here\ntester\n"), "{login:?}");
    assert!(!Path::new(&file).exists());
    assert!(target.link().uploaded() > 0 && target.link().connections() == 1);
}
