//! The local command that reaches a shell on the target.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::target::Route;
use crate::{ConnectOptions, Problem, Target, shell};

/// What OpenSSH prints at `LogLevel=VERBOSE` once it needs nothing more from the user.
pub const LOGGED_IN: &str = "Authenticated to ";

/// Ends plink's question about a host key. Some versions wait for the answer on stdin, which is our link.
pub const ASKS_ON_STDIN: &str = "(y/n, Return cancels connection";

/// Undoes what a configuration may hold for interactive logins and tunnels.
const OPENSSH_OPTIONS: [&str; 8] = [
    "RemoteCommand=none",
    "SessionType=default",
    "StdinNull=no",
    "ForkAfterAuthentication=no",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "LogLevel=VERBOSE",
    // Ends a client that we leave behind on a dead link.
    "ServerAliveInterval=20",
];

pub struct Transport<'a> {
    route: &'a Route,
    ssh_command: Vec<String>,
    openssh_options: Vec<&'static str>,
    pub login_timeout: Duration,
}

impl<'a> Transport<'a> {
    pub fn new(target: &'a Target, options: &ConnectOptions) -> Result<Self, Problem> {
        let (ssh_command, seconds) = match target.route {
            Route::Ssh { .. } => {
                let command = options.ssh_command.as_deref().filter(|command| !command.is_empty());
                let words = shell::split(command.unwrap_or("ssh"));
                (words.map_err(Problem::SshCommand)?, 15)
            }
            // The command may have a container or a whole machine to start.
            _ => (Vec::new(), 60),
        };
        Ok(Self {
            route: &target.route,
            ssh_command,
            openssh_options: OPENSSH_OPTIONS.into(),
            login_timeout: options.login_timeout.unwrap_or(Duration::from_secs(seconds)),
        })
    }

    /// Whether the command starts a bare shell, which takes the command line from its input.
    ///
    /// A lone `sh` survives both commands that keep their arguments apart, as `docker exec` does,
    /// and those that join them for another shell, as `ssh` and `adb shell` do.
    pub fn starts_bare_shell(&self) -> bool {
        !matches!(self.route, Route::Ssh { .. })
    }

    pub fn command(&self, line: &str) -> Command {
        let words = match self.route {
            Route::Local => vec!["/bin/sh".into()],
            Route::Exec(words) => [words, &["sh".into()][..]].concat(),
            Route::Ssh { user, host, port } => {
                let mut words = self.ssh_command.clone();
                let mut add = |more: &[&str]| words.extend(more.iter().map(|&word| word.into()));
                let mut port_option = "-p";
                if self.client_is("plink") {
                    add(&["-ssh", "-no-antispoof"]);
                    port_option = "-P";
                } else if !self.client_is("dbclient") {
                    self.openssh_options.iter().for_each(|option| add(&["-o", option]));
                }
                add(&["-T"]);
                port.iter().for_each(|port| add(&[port_option, &port.to_string()]));
                user.iter().for_each(|user| add(&["-l", user]));
                add(&[host, line]);
                words
            }
        };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    /// Stops passing an option that the client's `complaint` names as unknown. A client too old to
    /// know an option cannot have it in its configuration either.
    pub fn drop_unknown_option(&mut self, complaint: &str) -> bool {
        let before = self.openssh_options.len();
        self.openssh_options.retain(|option| {
            let name = option.split('=').next().unwrap_or(option).to_lowercase();
            !complaint.contains(&format!("command-line: line 0: Bad configuration option: {name}"))
        });
        self.openssh_options.len() < before
    }

    /// The client may follow a wrapper, such as `env` or `sshpass`.
    fn client_is(&self, name: &str) -> bool {
        let mut stems = self.ssh_command.iter().filter_map(|word| Path::new(word).file_stem());
        stems.any(|stem| stem.eq_ignore_ascii_case(name))
    }
}

/// `command` as one would type it, with a word in place of the long script `line`.
pub fn describe(command: &Command, line: &str) -> String {
    let mut words = Vec::new();
    for word in [command.get_program()].into_iter().chain(command.get_args()) {
        let word = if word == line { "SCRIPT".into() } else { word.to_string_lossy() };
        words.push(if word.contains(' ') { format!("'{word}'") } else { word.into_owned() });
    }
    words.join(" ")
}
