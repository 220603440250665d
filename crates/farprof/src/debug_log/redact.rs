//! Takes environment values and passwords out of a line.
//!
//! No code logs them on purpose. But a line may quote the user's ssh command, an error message, or
//! a path that came from a variable.

use std::ffi::OsString;

const HIDDEN: &str = "***";
/// A shorter value, such as `1` or `true`, would be found in every line.
const MIN_VALUE_BYTES: usize = 6;
/// What comes before a password in an ssh command. `-pw` is plink's.
const PASSWORD_OPTIONS: [&str; 2] = ["sshpass -p", " -pw "];

#[derive(Default)]
pub struct Redactor {
    /// Each value of `--env`, the longest first, with what stands for it.
    values: Vec<(String, String)>,
}

impl Redactor {
    /// `settings` are those of `--env`.
    pub fn new(settings: &[OsString]) -> Self {
        let mut values = Vec::new();
        for setting in settings {
            let setting = setting.to_string_lossy();
            let (name, value) = setting.split_once('=').unwrap_or(("", &setting));
            if value.len() >= MIN_VALUE_BYTES {
                values.push((value.to_owned(), format!("${{{name}}}")));
            }
        }
        values.sort_by_key(|(value, _)| std::cmp::Reverse(value.len()));
        Self { values }
    }

    pub fn redact(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (value, name) in &self.values {
            text = text.replace(value, name);
        }
        let (mut safe, mut rest) = (String::new(), text.as_str());
        while let Some((start, opener)) = next_secret(rest) {
            safe.extend([&rest[..start], HIDDEN]);
            rest = &rest[start + secret_length(&rest[start..], opener)..];
        }
        safe + rest
    }
}

/// Where the first password or value of a `NAME=` starts, with the character before that name.
fn next_secret(text: &str) -> Option<(usize, Option<char>)> {
    let is_in_name = |letter: char| letter.is_ascii_uppercase() || letter.is_ascii_digit() || letter == '_';
    let value = text.match_indices('=').find_map(|(at, _)| {
        let before = text[..at].trim_end_matches(is_in_name);
        let is_name = text[before.len()..at].contains(|letter: char| letter.is_ascii_uppercase());
        let opener = before.chars().next_back();
        (is_name && !opener.is_some_and(char::is_lowercase)).then_some((at + 1, opener))
    });
    let passwords = PASSWORD_OPTIONS.iter().filter_map(|option| {
        let password = text[text.find(option)? + option.len()..].trim_start();
        Some((text.len() - password.len(), None))
    });
    passwords.chain(value).min()
}

/// A secret ends with its word, unless it or its name follows a quote or a bracket.
fn secret_length(text: &str, opener: Option<char>) -> usize {
    let end = match (opener, text.chars().next()) {
        (Some('('), _) => text.rfind(')'),
        (Some(quote @ ('\'' | '"')), _) => text.find(quote),
        (_, Some(quote @ ('\'' | '"'))) => text[1..].find(quote).map(|at| at + 2),
        _ => {
            text.find(|letter: char| letter.is_whitespace()).map(|at| text[..at].trim_end_matches(']').len())
        }
    };
    end.unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn values_and_passwords_are_hidden_and_the_rest_is_kept() {
        let redactor = Redactor::new(&["LIB=/opt/own".into(), "N=1".into()]);
        for (text, expected) in [
            ("pid 1 maps /opt/own/a.so", "pid 1 maps ${LIB}/a.so"),
            ("env KEY=abc 'B_2=d e' C=\"f g\" ssh", "env KEY=*** 'B_2=***' C=*** ssh"),
            ("[exec:env A=1] not found (PATH=/a b:/c)\nGive", "[exec:env A=***] not found (PATH=***)\nGive"),
            (
                "sshpass -p 'a b' ssh -p 22 -o LogLevel=VERBOSE",
                "sshpass -p *** ssh -p 22 -o LogLevel=VERBOSE",
            ),
            ("plink -pw abc -o ForwardX11=no", "plink -pw *** -o ForwardX11=no"),
        ] {
            assert_eq!(redactor.redact(text), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_text_around_a_value_lets_it_through(before in "[Aé='\"() \\]]{0,9}", after in "[Aé='\"() \\]]{0,9}") {
            let safe = Redactor::new(&["KEY=hunter2".into()]).redact(&format!("{before}hunter2{after}"));
            prop_assert!(!safe.contains("hunter2"));
        }
    }
}
