//! The machine to profile, as `--target` spells it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::shell;

/// Displays as the user typed it. The default is this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    text: String,
    pub(crate) route: Route,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Local,
    Ssh {
        user: Option<String>,
        host: String,
        port: Option<u16>,
    },
    /// A command that runs its further arguments on the target.
    Exec(Vec<String>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}\nA target is [ssh:][USER@]HOST[:PORT], docker:NAME, k8s:[NAMESPACE/]POD or exec:COMMAND.")]
pub struct TargetError(String);

impl Target {
    pub fn local() -> Self {
        Self { text: "localhost".into(), route: Route::Local }
    }

    pub fn is_local(&self) -> bool {
        self.route == Route::Local
    }
}

impl Default for Target {
    fn default() -> Self {
        Self::local()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl FromStr for Target {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let text = text.trim();
        let exec = |words: &[&str]| Route::Exec(words.iter().map(|&word| word.into()).collect());
        let route = match text.split_once(':') {
            Some(("exec", command)) => Route::Exec(shell::split(command).map_err(TargetError)?),
            Some(("docker", name)) => exec(&["docker", "exec", "-i", checked("container", name)?]),
            Some(("k8s", pod)) => match pod.split_once('/') {
                Some((namespace, pod)) => {
                    let (namespace, pod) = (checked("namespace", namespace)?, checked("pod", pod)?);
                    exec(&["kubectl", "exec", "-i", "-n", namespace, pod, "--"])
                }
                None => exec(&["kubectl", "exec", "-i", checked("pod", pod)?, "--"]),
            },
            Some(("ssh", address)) => ssh_route(address.strip_prefix("//").unwrap_or(address))?,
            _ => ssh_route(text)?,
        };
        Ok(Self { text: text.into(), route })
    }
}

fn ssh_route(address: &str) -> Result<Route, TargetError> {
    let (user, address) = match address.rsplit_once('@') {
        Some((user, address)) => (Some(checked("user", user)?.into()), address),
        None => (None, address),
    };
    let without_zone = address.split('%').next().unwrap_or(address);
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') && without_zone.parse::<Ipv6Addr>().is_err() => {
            let number = port.parse().ok().filter(|&number| number != 0);
            let invalid = || TargetError(format!("the port {port:?} is not a number from 1 to 65535"));
            (host, Some(number.ok_or_else(invalid)?))
        }
        _ => (address, None),
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    Ok(Route::Ssh { user, host: checked("host", host)?.into(), port })
}

/// A client would take a leading dash for an option, and ssh before 9.6 pastes names into the shell
/// text of a `ProxyCommand`. Spaces stay, since PuTTY's saved sessions have them.
fn checked<'a>(what: &str, name: &'a str) -> Result<&'a str, TargetError> {
    let fault = if name.is_empty() {
        "is empty".into()
    } else if name.starts_with('-') {
        "starts with a dash".into()
    } else if let Some(bad) = name.chars().find(|&c| c.is_control() || "'\"`$;&|<>".contains(c)) {
        format!("contains {bad:?}")
    } else {
        return Ok(name);
    };
    Err(TargetError(format!("the {what} name {fault}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(text: &str) -> Route {
        text.parse::<Target>().unwrap().route
    }

    #[test]
    fn reads_every_ssh_spelling() {
        for (text, user, host, port) in [
            ("box", None, "box", None),
            ("me@box:2222", Some("me"), "box", Some(2222)),
            ("ssh:docker:22", None, "docker", Some(22)),
            ("ssh://me@corp.example@box", Some("me@corp.example"), "box", None),
            ("::1", None, "::1", None),
            ("fe80::1%eth0", None, "fe80::1%eth0", None),
            ("[::1]", None, "::1", None),
            ("me@[::1]:22", Some("me"), "::1", Some(22)),
            ("My Session", None, "My Session", None),
        ] {
            assert_eq!(route(text), Route::Ssh { user: user.map(Into::into), host: host.into(), port });
        }
    }

    #[test]
    fn containers_are_spellings_of_exec() {
        assert_eq!(route("docker:web"), route("exec:docker exec -i web"));
        assert_eq!(route("k8s:web"), route("exec:kubectl exec -i web --"));
        assert_eq!(route("k8s:shop/web"), route("exec:kubectl exec -i -n shop 'web' --"));
    }

    #[test]
    fn refuses_with_the_cause() {
        for (text, cause) in [
            ("", "host name is empty"),
            ("@box", "user name is empty"),
            ("box:0", "port \"0\""),
            ("podman:web", "port \"web\""),
            ("-v", "starts with a dash"),
            ("docker:-d", "starts with a dash"),
            ("a;b", "contains ';'"),
            ("k8s:shop/", "pod name is empty"),
            ("exec:", "is empty"),
            ("exec:sh 'x", "unclosed quote"),
        ] {
            let error = text.parse::<Target>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
