//! How reports spell functions, and how names that users type pick them. The host and the target
//! share it, so that a name means the same to `collect` as to `report`.

mod folded;
mod fortran;
pub mod pattern;
mod symbol;

pub use symbol::function_name;

/// Comparing takes the product of two lengths, so only this much of each name counts.
const COMPARED_BYTES: usize = 200;

/// Asks after the `known` names that are nearest to a mistyped one, if any is near.
pub fn did_you_mean<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let typed = typed[..typed.floor_char_boundary(COMPARED_BYTES)].to_lowercase();
    let likeness = |known: &str| {
        let known = known.to_lowercase();
        let spelling = [&known, pattern::last_identifier(&known)].map(|form| {
            strsim::normalized_damerau_levenshtein(&typed, &form[..form.floor_char_boundary(COMPARED_BYTES)])
        });
        let part = if known.contains(&typed) { 0.7 + 0.2 / known.len().max(1) as f64 } else { 0.0 };
        spelling.into_iter().fold(part, f64::max)
    };
    let mut near: Vec<_> =
        known.into_iter().map(|known| (likeness(known), known)).filter(|near| near.0 >= 0.6).collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    near.dedup();
    let near: Vec<_> = near.iter().take(4).map(|near| format!("`{}`", near.1)).collect();
    (!near.is_empty()).then(|| format!("Did you mean {}?", near.join(" or ")))
}

/// The distinct names in a list. Commas within `<>`, `()` or an event's `//` are part of a name.
pub fn split_list(list: &str) -> Vec<&str> {
    let (mut depth, mut in_terms) = (0_usize, false);
    let ends_a_name = |(at, character): &(usize, char)| {
        let closed_later = |closer| list[at + character.len_utf8()..].contains(closer);
        match character {
            '<' if closed_later('>') => depth += 1,
            '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            // Go's names hold slashes too, but then a dot comes before the next comma.
            '/' => {
                in_terms = !in_terms
                    && closed_later('/')
                    && !list[*at..].split(',').take(1).any(|rest| rest.contains('.'))
            }
            _ => {}
        }
        *character == ',' && depth == 0 && !in_terms
    };
    let (mut names, mut start) = (Vec::new(), 0);
    for end in list.char_indices().filter(ends_a_name).map(|(at, _)| at).chain([list.len()]) {
        let name = list[std::mem::replace(&mut start, end + 1)..end].trim();
        if !name.is_empty() && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_splits_only_between_names() {
        assert_eq!(split_list(" a, b,,a,"), ["a", "b"]);
        assert_eq!(
            split_list("cpu/event=1,umask=2/u,cycles/period=9/,cs"),
            ["cpu/event=1,umask=2/u", "cycles/period=9/", "cs"]
        );
        assert_eq!(split_list("max<int, é>,Set::operator<,run"), ["max<int, é>", "Set::operator<", "run"]);
        assert_eq!(
            split_list("net/http.(*conn).serve,net/url.Parse"),
            ["net/http.(*conn).serve", "net/url.Parse"]
        );
    }
}
