//! A real ssh server with a noisy login and no open port, whose files the host cannot see.
//!
//! The client's `ProxyCommand` reaches a Unix socket. Each connection passes through the [`Link`]
//! to a server in inetd mode, inside the target's namespace.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tempfile::TempDir;

use crate::namespace::Namespace;
use crate::{Link, Process, output, refuse};

/// The login user's password, for ssh and sudo.
pub const PASSWORD: &str = "open sesame";
const PASSWORD_HASH: &str =
    "$6$farprof$uEQK77Qt8fLRZVgIR.9N99y4kXHG6c41VHkv1kDWGdwUADfZ6Pr.Qi18u7yhvF9zVWTDDs7jwgrf/fmIsZi4F1";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MOUNTS: &str = "
for dir in /tmp /var/tmp /dev/shm; do mount -t tmpfs -o mode=1777 tmpfs $dir; done
for dir in /srv /run; do mount -t tmpfs -o mode=755 tmpfs $dir; done";

#[derive(Clone, Default)]
pub struct SshBuilder {
    root: bool,
    dropbear: bool,
    shell: Option<String>,
    sshd_config: String,
    ssh_config: String,
    before_login: String,
    refused: Vec<(libc::c_long, i32)>,
}

impl SshBuilder {
    /// Logs in as root, not as the ordinary user `tester`.
    pub fn root(self) -> Self {
        Self { root: true, ..self }
    }

    /// Serves with Dropbear, not OpenSSH.
    pub fn dropbear(self) -> Self {
        Self { dropbear: true, ..self }
    }

    /// The login shell's path. The default is bash.
    pub fn shell(self, path: &str) -> Self {
        Self { shell: Some(path.into()), ..self }
    }

    /// Lines of the server's configuration, which outrank the defaults.
    pub fn sshd_config(self, lines: &str) -> Self {
        Self { sshd_config: lines.into(), ..self }
    }

    /// Lines of the client's configuration, which outrank the defaults.
    pub fn ssh_config(self, lines: &str) -> Self {
        Self { ssh_config: lines.into(), ..self }
    }

    /// A script for the root shell that then becomes the server: `ulimit -l 64`, say.
    pub fn before_login(self, script: &str) -> Self {
        Self { before_login: script.into(), ..self }
    }

    /// System calls that fail in every login, as for [`refuse`].
    pub fn refusing(self, calls: &[(libc::c_long, i32)]) -> Self {
        Self { refused: calls.into(), ..self }
    }

    pub fn start(self) -> SshTarget {
        let (user, uid) = if self.root { ("root", 0) } else { ("tester", unused_uid()) };
        let target = SshTarget {
            namespace: Namespace::new(MOUNTS),
            directory: TempDir::with_prefix("farprof-target-").unwrap(),
            link: Link::default(),
            stopped: Arc::default(),
            user,
            uid,
        };
        self.furnish(&target);
        self.configure_client(&target);
        self.listen(&target);
        target
    }

    fn furnish(&self, target: &SshTarget) {
        fs::create_dir(target.path("/run/target")).unwrap();
        for key in [target.key(), target.path("/run/target/host_key")] {
            output(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(key));
        }
        fs::copy(target.key().with_extension("pub"), target.path("/run/target/key.pub")).unwrap();
        let defaults = "HostKey /run/target/host_key\nBanner /run/target/banner\nUsePAM no\nPermitRootLogin yes\n\
                        PasswordAuthentication no\nKbdInteractiveAuthentication no\nPrintLastLog no\n";
        fs::write(target.path("/run/target/sshd_config"), format!("{}\n{defaults}", self.sshd_config))
            .unwrap();
        let (SshTarget { user, uid, .. }, home) = (target, target.home());
        let shell = self.shell.as_deref().unwrap_or("/bin/bash");
        let variables =
            format!("user={user} uid={uid} shell={shell} home={home} password_hash='{PASSWORD_HASH}'");
        target.run_as_root(&format!("{variables}\n{}", include_str!("login.sh")));
        if self.dropbear {
            target.run_as_root("cd /run/target; dropbearconvert openssh dropbear host_key dropbear_key");
        }
    }

    fn configure_client(&self, target: &SshTarget) {
        let directory = target.directory.path();
        let host_key = fs::read_to_string(target.path("/run/target/host_key.pub")).unwrap();
        fs::write(directory.join("known_hosts"), format!("* {host_key}")).unwrap();
        let config = format!(
            "Host *\n{}\nUser {}\nProxyCommand {}\nIdentityFile {}\nIdentitiesOnly yes\nIdentityAgent none\n\
             UserKnownHostsFile {}/known_hosts\nUpdateHostKeys no\nKexAlgorithms curve25519-sha256\n",
            self.ssh_config,
            target.user,
            target.proxy_command(),
            target.key().display(),
            directory.display(),
        );
        fs::write(directory.join("config"), config).unwrap();
    }

    fn listen(self, target: &SshTarget) {
        let server = match self.dropbear {
            true => "dropbear -i -r /run/target/dropbear_key -b /run/target/banner",
            false => "/usr/sbin/sshd -i -f /run/target/sshd_config -E /run/target/log",
        };
        let script = format!("{}\nexec {server}", self.before_login);
        let listener = UnixListener::bind(target.socket()).unwrap();
        let (link, stopped, enter) =
            (target.link.clone(), target.stopped.clone(), target.namespace.enter(&[]));
        thread::spawn(move || {
            for host in listener.incoming().flatten().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                let (ours, theirs) = UnixStream::pair().unwrap();
                let theirs = OwnedFd::from(theirs);
                let mut server = command(&enter);
                server.args(["sh", "-ec", &script]).stdin(theirs.try_clone().unwrap()).stdout(theirs);
                let mut server = refuse(&mut server, &self.refused).stderr(Stdio::null()).spawn().unwrap();
                thread::spawn(move || server.wait());
                link.join(host, ours);
            }
        });
    }
}

/// The kernel budgets perf's locked memory by user, so tests that run at once must not share one.
fn unused_uid() -> u32 {
    static TARGETS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    20_000 + (std::process::id() * 97 + TARGETS.fetch_add(1, Ordering::SeqCst)) % 40_000
}

fn command(words: &[String]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().env("PATH", PATH);
    command
}

/// Its home, /srv, /run, /tmp, /var/tmp and /dev/shm are private. It shares the rest with the host.
pub struct SshTarget {
    namespace: Namespace,
    directory: TempDir,
    link: Link,
    stopped: Arc<AtomicBool>,
    user: &'static str,
    uid: u32,
}

impl SshTarget {
    /// The name to pass to `--target`. With [`Self::ssh_command`], any other name works too.
    pub const HOST: &str = "target.invalid";

    /// OpenSSH, bash and an ordinary user.
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> SshBuilder {
        SshBuilder::default()
    }

    /// For `--ssh-command` or `FARPROF_SSH`.
    pub fn ssh_command(&self) -> String {
        format!("ssh -F {}/config", self.directory.path().display())
    }

    /// Joins stdin and stdout to the server, for clients other than OpenSSH.
    pub fn proxy_command(&self) -> String {
        format!("socat -t0.05 - UNIX-CONNECT:{}", self.socket().display())
    }

    /// The login's private key, on the host.
    pub fn key(&self) -> PathBuf {
        self.directory.path().join("key")
    }

    /// The same machine and user as an `exec:` target.
    pub fn exec_target(&self) -> String {
        format!("exec:{}", self.enter_as_user().join(" "))
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// All that runs on it.
    pub fn processes(&self) -> Vec<Process> {
        self.namespace.processes()
    }

    pub fn user(&self) -> &'static str {
        self.user
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    pub fn home(&self) -> String {
        format!("/srv/{}", self.user)
    }

    /// A path on the target, absolute or from its home, as the target spells it.
    pub fn absolute(&self, path: &str) -> String {
        Path::new(&self.home()).join(path).to_string_lossy().into()
    }

    /// The test's back door to a path on the target, for `std::fs`. Never show it to farprof.
    pub fn path(&self, path: &str) -> PathBuf {
        self.namespace.path(&self.absolute(path))
    }

    /// Creates an executable file of the login user, and its directories. Returns its absolute path.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> String {
        // A file that this process had open could reach another thread's child, and be "busy" to run.
        let script = r#"mkdir -p "$(dirname "$0")" && cat >"$0" && chmod 755 "$0""#;
        let mut writer = self.command("sh").args(["-c", script, path]).stdin(Stdio::piped()).spawn().unwrap();
        writer.stdin.take().unwrap().write_all(contents.as_ref()).unwrap();
        assert!(writer.wait().unwrap().success(), "cannot write {path} on the target");
        self.absolute(path)
    }

    /// Runs `program` on the target without ssh, as the login user in its home. The child's id is
    /// the program's, and is the same on the target.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command(&self.enter_as_user());
        command.arg(program);
        command
    }

    /// As [`Self::command`], as root.
    pub fn root_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command(&self.namespace.enter(&[]));
        command.args(["env", "-C", &self.home()]).arg(program);
        command
    }

    /// Runs a script that must succeed, as the login user, and returns its stdout.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        output(self.command("sh").args(["-ec", script]))
    }

    /// As [`Self::run`], as root in `/`. What it mounts stays private, as does /etc/sudoers.d.
    #[track_caller]
    pub fn run_as_root(&self, script: &str) -> String {
        output(command(&self.namespace.enter(&[])).args(["sh", "-ec", script]))
    }

    fn enter_as_user(&self) -> Vec<String> {
        let enter =
            self.namespace.enter(&[format!("--setuid={}", self.uid), format!("--setgid={}", self.uid)]);
        let home = self.home();
        let environment = format!("env -i -C {home} HOME={home} PATH={PATH}");
        enter.into_iter().chain(environment.split(' ').map(String::from)).collect()
    }

    fn socket(&self) -> PathBuf {
        self.directory.path().join("socket")
    }
}

impl Drop for SshTarget {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        // Wakes the listener.
        let _ = UnixStream::connect(self.socket());
        self.link.cut();
    }
}
