//! How a value that the user typed picks names.

use crate::folded::members;

/// Whether `text` is `pattern`, in which `*` stands for any run of characters.
pub fn matches(pattern: &str, text: &str) -> bool {
    // Most patterns that are tried differ in their first letter.
    if pattern
        .as_bytes()
        .first()
        .is_some_and(|first| *first != b'*' && Some(first) != text.as_bytes().first())
    {
        return false;
    }
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

/// A path also answers to its last components.
pub fn matches_path(pattern: &str, path: &str) -> bool {
    matches(pattern, path) || path.match_indices('/').any(|(slash, _)| matches(pattern, &path[slash + 1..]))
}

/// `Vec<T>::push::<A>` gives `Vec::push`.
fn without_generics(name: &str) -> String {
    let mut depth = 0_usize;
    let outside = name.chars().filter(|&character| {
        let was = depth;
        match character {
            '<' => depth += 1,
            '>' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was == 0 && depth == 0
    });
    outside.collect::<String>().trim_end_matches(':').to_owned()
}

pub fn last_identifier(name: &str) -> &str {
    name.rsplit("::").next().unwrap_or(name)
}

/// The functions called exactly `typed`, or failing that, those that it fits without their
/// namespace or generic arguments.
pub fn pick_functions<'a>(typed: &str, names: &[&'a str]) -> Vec<&'a str> {
    let having = |fits: &dyn Fn(&str) -> bool| -> Vec<&'a str> {
        names.iter().copied().filter(|name| *name == typed || members(name).any(fits)).collect()
    };
    let mut exact = having(&|name| name == typed);
    if !exact.is_empty() {
        exact.dedup();
        return exact;
    }
    let typed = crate::function_name(typed);
    let forms = ["", "*::", "*.", "*\\", "*#"].map(|qualifier| format!("{qualifier}{typed}"));
    let fits = |name: &str| forms.iter().any(|form| matches(form, name));
    having(&|name| fits(name) || fits(&without_generics(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_match_any_run() {
        assert!(matches("lib*.so*", "libc.so.6"));
        assert!(matches("*", ""));
        assert!(!matches("ab*ba", "aba"));
        assert!(matches_path("src/a.c", "/home/src/a.c") && !matches_path("a.c", "/home/data.c"));
    }

    #[test]
    fn an_exact_name_wins_over_short_forms() {
        let names = ["parse", "json::parse", "Vec<T>::push::<A>", "reparse"];
        assert_eq!(pick_functions("parse", &names), ["parse"]);
        assert_eq!(pick_functions("parse", &names[1..]), ["json::parse"]);
        assert_eq!(pick_functions("Vec::push", &names), ["Vec<T>::push::<A>"]);
        let methods = ["com.shop.Cart.total", "Shop\\Cart::total", "Cart#total", "subtotal"];
        assert_eq!(pick_functions("total", &methods), methods[..3]);
        assert_eq!(pick_functions("Cart.total", &methods), methods[..1]);
        assert_eq!(pick_functions("Cart::total", &methods), methods[1..2]);
    }

    #[test]
    fn shared_code_answers_to_each_of_its_functions() {
        let names = ["add", "sum [folded with ns::total and add and others]"];
        assert_eq!(pick_functions("add", &names), names);
        for typed in ["sum", "total", names[1]] {
            assert_eq!(pick_functions(typed, &names), names[1..]);
        }
        assert!(pick_functions("others", &names).is_empty());
    }
}
