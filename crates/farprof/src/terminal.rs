//! farprof's own messages. They go to stderr, so that stdout is only a report or the program's.

use std::fmt::Display;
use std::io::Write;

/// Prints one message. It may quote a target or a file, so it cannot steer the terminal.
pub fn say(message: impl Display) {
    farprof_log::info!("told the user: {message}");
    let line = format!("farprof: {}\n", printable(message.to_string().trim_end()));
    // With stderr gone there is nobody left to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// `text` with its control characters spelled out, other than line ends and tabs.
pub fn printable(text: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(farprof_report::text::printable)).join("\t");
    Vec::from_iter(text.replace("\r\n", "\n").split('\n').map(line)).join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_become_text() {
        assert_eq!(super::printable("é\x1b[2J\r\n\tb\r\u{202e}"), "é\\u{1b}[2J\n\tb\\r\\u{202e}");
    }
}
