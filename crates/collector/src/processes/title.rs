//! The title that a process has written over its arguments, as servers do to say which of their parts it is.

use farprof_sys::procfs;

const MAX_CHARACTERS: usize = 80;

pub fn title_of(pid: u32) -> Option<String> {
    title_in(&procfs::read_text(format!("/proc/{pid}/cmdline"))?)
}

/// A title is one string, which has spaces or is padded to the length of the arguments. Results keep
/// arguments out of names, so it is cut at the first option.
fn title_in(command_line: &str) -> Option<String> {
    let text = command_line.trim_end_matches('\0');
    let is_padded = command_line.len() > text.len() + 1;
    let mut words = text.split_whitespace();
    let first = words.next()?;
    // A program with no arguments may have spaces in its path.
    let is_path = first.contains('/') && words.clone().any(|word| word.contains('/'));
    if text.contains('\0') || !is_padded && (is_path || !text.contains(' ')) {
        return None;
    }
    let words = first.rsplit('/').take(1).chain(words.take_while(|word| !word.starts_with('-')));
    Some(words.collect::<Vec<_>>().join(" ").chars().take(MAX_CHARACTERS).collect())
}

#[cfg(test)]
mod tests {
    use super::title_in;

    #[test]
    fn arguments_are_no_title() {
        for plain in ["", "sleep\0", "sleep\x005\0", "sh\0-c\0echo a\0", "/opt/My App/run\0"] {
            assert_eq!(title_in(plain), None, "{plain:?}");
        }
    }

    #[test]
    fn a_title_loses_its_padding_its_directory_and_its_options() {
        for (written, title) in [
            ("postgres: 15/main: walwriter \0\0\0", "postgres: 15/main: walwriter"),
            ("/usr/bin/redis-server *:6379\0", "redis-server *:6379"),
            ("browser --password=secret\0", "browser"),
            ("worker\0\0\0\0", "worker"),
        ] {
            assert_eq!(title_in(written).as_deref(), Some(title));
        }
    }
}
