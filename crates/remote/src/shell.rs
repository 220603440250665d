//! Command lines that mean the same to every login shell.

/// Splits a command that the user gave as one text. There is at least one word.
pub fn split(command: &str) -> Result<Vec<String>, String> {
    // On Windows a backslash separates directories and escapes nothing.
    let text = if cfg!(windows) { command.replace('\\', r"\\") } else { command.into() };
    match shlex::split(&text) {
        None => Err(format!("the command {command:?} has an unclosed quote")),
        Some(words) if words.is_empty() => Err("the command is empty".into()),
        Some(words) => Ok(words),
    }
}

/// One line that replaces the shell reading it with `/bin/sh`, running `script` on `arguments`.
///
/// csh allows no newline in a word, so the script travels in `printf %b` form, and the arguments
/// must hold none.
pub fn command_line(script: &str, arguments: &[String]) -> String {
    let encoded = format!("shift\n{script}").replace('\\', r"\\").replace('\n', r"\n");
    let words = [r#"eval "$(printf %b "$1")""#, "sh", &encoded];
    let words = words.into_iter().chain(arguments.iter().map(String::as_str));
    words.fold("exec /bin/sh -c".into(), |line, word| line + " " + &quote(word))
}

/// Inside single quotes csh acts on `!` and fish on `\`. Outside, all agree on a backslash escape.
fn quote(word: &str) -> String {
    let mut quoted = String::from("'");
    for character in word.chars() {
        match character {
            '\'' | '\\' | '!' => quoted.extend(['\'', '\\', character, '\'']),
            _ => quoted.push(character),
        }
    }
    quoted + "'"
}

#[cfg(all(test, unix))]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_shell_passes_words_on_unchanged(words in prop::collection::vec(r#"[ -~é\t'"\\!$]{0,40}"#, 1..8)) {
            let line = super::command_line("for word do\nprintf '%s\\n' \"$word\"\ndone", &words);
            for shell in ["bash", "dash", "zsh", "tcsh", "fish --no-config", "busybox ash"] {
                let shell: Vec<_> = shell.split(' ').collect();
                let output = Command::new(shell[0]).args(&shell[1..]).args(["-c", &line]).output();
                let output = output.expect("a shell is missing: run `cargo xtask setup`");
                prop_assert_eq!(String::from_utf8_lossy(&output.stdout), words.join("\n") + "\n", "{:?}", shell);
            }
        }
    }
}
