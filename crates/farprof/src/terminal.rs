//! farprof's own messages. They go to stderr, so that stdout is only a report or the program's.

use std::fmt::Display;
use std::io::Write;

/// Prints one message. It may quote a target or a file, so it cannot steer the terminal.
pub fn say(message: impl Display) {
    let line = format!("farprof: {}\n", printable(message.to_string().trim_end()));
    // With stderr gone there is nobody left to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// `text` with its control characters spelled out, other than line ends and tabs.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || character.is_control() && !matches!(character, '\n' | '\t') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_become_text() {
        assert_eq!(super::printable("é\x1b[2J\r\n\tb\r\u{202e}"), "é\\u{1b}[2J\n\tb\\r\\u{202e}");
    }
}
