//! Decides who may talk to the server. Other users of this machine can reach its port, and any
//! web site can make the user's browser send requests to it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::{HeaderMap, header};
use subtle::ConstantTimeEq;

/// Every response has these, unless it sets its own.
pub const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

pub struct Guard {
    pub token: String,
    /// Can be traded for the token once. A browser's command line, which every user can read, gets this.
    pub ticket: String,
    ticket_is_spent: AtomicBool,
}

fn secret() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn is_same(secret: &str, given: Option<&str>) -> bool {
    given.is_some_and(|given| given.as_bytes().ct_eq(secret.as_bytes()).into())
}

impl Guard {
    pub fn new() -> io::Result<Self> {
        Ok(Self { token: secret()?, ticket: secret()?, ticket_is_spent: AtomicBool::new(false) })
    }

    pub fn accepts(&self, token: Option<&str>) -> bool {
        is_same(&self.token, token)
    }

    pub fn redeems(&self, ticket: Option<&str>) -> bool {
        is_same(&self.ticket, ticket) && !self.ticket_is_spent.swap(true, Ordering::Relaxed)
    }
}

/// Whether a request names this machine, and comes from no other site. Any port will do, since
/// `ssh -L` may forward another one.
pub fn is_local(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(header::HOST).and_then(|host| host.to_str().ok()) else { return false };
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |parts| parts.0);
    let own_origin = format!("http://{host}");
    ["127.0.0.1", "localhost", "[::1]"].contains(&name)
        && headers.get_all(header::ORIGIN).iter().all(|origin| *origin == own_origin)
}
