//! Why a target could not be reached, and what to do about it.

use std::io;
use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {target}: {problem}")]
pub struct ConnectError {
    pub target: String,
    pub problem: Problem,
}

/// Text from the target is free of control characters, but for newlines in `printed`.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}\nCorrect --ssh-command or FARPROF_SSH.")]
    SshCommand(String),
    #[error("the path {path:?} has a control character\nChoose another path.")]
    ControlCharacter { path: String },
    #[error(
        "cannot run `{program}`: {cause}\nInstall it, or give its path in --ssh-command or an exec: target."
    )]
    NoClient { program: String, cause: io::Error },
    #[error("{}", refusal(*logged_in, *status, printed))]
    Refused { logged_in: bool, status: Option<ExitStatus>, printed: String },
    #[error("{}", stall(*logged_in, *seconds, printed))]
    Stalled { logged_in: bool, seconds: u64, printed: String },
    #[error("the login was interrupted")]
    Interrupted,
    #[error(
        "the connection goes through a terminal, which would damage binary data\n\
         Remove -t or --tty from the command that reaches the target."
    )]
    Terminal,
    #[error("it runs {system:?}, and farprof profiles only Linux\nName a Linux machine with --target.")]
    NotLinux { system: String },
    #[error("this build of farprof has no agent for {architecture}\n{}", how_to_add(architecture))]
    NoAgent { architecture: String },
    #[error("the agent inside this farprof is damaged: {0}\nInstall farprof again.")]
    DamagedAgent(io::Error),
    #[error(
        "no directory there can hold and run the agent{}\n\
         Free some space, or name a writable directory without noexec in --target-install-dir, \
         or have an administrator install the agent and pass --agent.",
        indented(&skipped.join("\n"))
    )]
    NoDirectory { skipped: Vec<String> },
    #[error(
        "cannot run the agent {path}{}\nCorrect --agent, or leave it out and farprof sends its own.",
        indented(printed)
    )]
    AgentNotRunnable { path: String, printed: String },
    #[error(
        "{path} is not the agent of this build of farprof\n\
         Replace it with the file that `farprof agent --arch {architecture} -o FILE` writes, or leave out --agent."
    )]
    OtherBuild { path: String, architecture: String },
    #[error(
        "the link closed before the agent started{}\nTry again: nothing needs cleaning up.",
        indented(printed)
    )]
    Lost { printed: String },
    #[error(
        "nothing got through for {seconds} s\nCheck the network and try again: nothing needs cleaning up."
    )]
    Hung { seconds: u64 },
}

/// Phrases of OpenSSH, PuTTY and Dropbear, in lower case, with their cause and next step.
const LOGIN_FAILURES: [(&[&str], &str, &str); 5] = [
    (
        &["could not resolve", "does not exist", "name or service not known", "error resolving"],
        "the host name is unknown",
        "Check its spelling, and your ssh configuration if it is an alias.",
    ),
    (
        &["host key verification failed", "host key is not cached", "host key does not match"],
        "its host key is not trusted",
        "Log in once with your ssh client, check the key's fingerprint and accept it.",
    ),
    (
        &["permission denied (", "authentication failures", "no supported authentication", "no auth methods"],
        "the server refused the login",
        "Check the user name, and that your key is loaded (`ssh-add -l`) and in authorized_keys there.",
    ),
    (
        &["connection refused"],
        "nothing accepts connections on that port",
        "Check the port, and that the server is running.",
    ),
    (
        &["timed out", "no route to host", "network is unreachable"],
        "the host cannot be reached",
        "Check the address, and any VPN, firewall or jump host on the way.",
    ),
];

fn refusal(logged_in: bool, status: Option<ExitStatus>, printed: &str) -> String {
    let lower = printed.to_lowercase();
    let known =
        LOGIN_FAILURES.iter().find(|(phrases, ..)| phrases.iter().any(|phrase| lower.contains(phrase)));
    let (cause, next) = match known {
        // With ssh's own status for failure, it may have been only a jump host that let us in.
        _ if logged_in && (known.is_none() || status.and_then(|status| status.code()) != Some(255)) => (
            "the login ended without running our command",
            "The account needs a real shell, no forced command, and start-up files that do not exit.",
        ),
        Some(&(_, cause, next)) => (cause, next),
        None => (
            "the client ended without reaching a shell",
            "Check that it can run `sh` there by hand. An exec: command must pass stdin on, as `docker exec -i` does.",
        ),
    };
    let status = status.filter(|_| printed.is_empty()).map(|status| format!(" ({status})"));
    format!("{cause}{}{}\n{next}", status.unwrap_or_default(), indented(printed))
}

fn stall(logged_in: bool, seconds: u64, printed: &str) -> String {
    let (cause, next) = match logged_in {
        true => (
            "the login did not run our command",
            "A forced command or a start-up file may be waiting for input: start other shells, such as fish, \
             only in interactive logins.",
        ),
        false => ("no answer", "Check the address, and any VPN, firewall or jump host on the way."),
    };
    format!("{cause} in {seconds} s{}\n{next} If it is only slow, raise --login-timeout.", indented(printed))
}

fn how_to_add(architecture: &str) -> String {
    let install = match architecture {
        "x86_64" | "aarch64" => format!("`rustup target add {architecture}-unknown-linux-musl`"),
        "armv7" => {
            "`rustup target add armv7-unknown-linux-gnueabihf && sudo apt install gcc-arm-linux-gnueabihf`"
                .into()
        }
        "riscv64" => {
            "`rustup target add riscv64gc-unknown-linux-gnu && sudo apt install gcc-riscv64-linux-gnu`".into()
        }
        _ => {
            return "Agents exist for x86_64, aarch64, armv7 and riscv64. Record there with perf, and use `farprof import`."
                .into();
        }
    };
    format!(
        "Run {install}, or `cargo xtask setup` in farprof's sources. Then build farprof again with \
         FARPROF_AGENTS=native,{architecture}."
    )
}

fn indented(text: &str) -> String {
    text.lines().flat_map(|line| ["\n  ", line]).collect()
}
