//! A running `farprof view`, and the browser scripts of crates/web/tests that drive its page.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

/// It is killed when dropped.
pub struct Viewer {
    server: Child,
    pub url: String,
}

/// A script that drives a browser, not yet started.
pub fn browser_script(script: &str) -> Command {
    let mut node = crate::consumer("node");
    node.arg(format!("{}/../web/tests/{script}", env!("CARGO_MANIFEST_DIR")));
    node
}

/// Runs one, and returns what it printed.
#[track_caller]
pub fn browse(script: &str, arguments: &[&str]) -> String {
    crate::output(browser_script(script).args(arguments))
}

impl Viewer {
    /// `view` is the command with its results.
    pub fn start(mut view: Command) -> Self {
        let mut server = view.arg("--no-open").stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(server.stdout.take().unwrap()).lines().next();
        Self { server, url: url.expect("view printed no address").unwrap() }
    }

    /// Runs a script with the address and the server's process id.
    #[track_caller]
    pub fn drive(&self, script: &str) {
        browse(script, &[&self.url, &self.server.id().to_string()]);
    }

    /// Such as `127.0.0.1:4000`.
    pub fn address(&self) -> &str {
        self.url.split('/').nth(2).unwrap()
    }

    /// The whole response to a request line, such as `GET /`, with exactly these headers.
    pub fn request(&self, line: &str, headers: &[&str]) -> String {
        let mut stream = TcpStream::connect(self.address()).unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        write!(stream, "{line} HTTP/1.1\r\n{headers}Connection: close\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }
}

impl Drop for Viewer {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
