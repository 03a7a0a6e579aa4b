//! Keys and values as people type them.

/// Names that people know from other caches, and the keys that they stand for.
const OTHER_NAMES: [(&str, &str); 8] = [
    ("maxsize", "max_bytes"),
    ("maxmem", "max_bytes"),
    ("maxmemory", "max_bytes"),
    ("bytes", "max_bytes"),
    ("maxcount", "max_entries"),
    ("maxentry", "max_entries"),
    ("maxregions", "max_entries"),
    ("entries", "max_entries"),
];

/// The text without the spaces, quotes and byte order mark that files and launchers leave around it.
pub(super) fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}'))
}

/// The characters that count, in lower case.
pub(super) fn normalised(text: &str) -> impl Iterator<Item = char> + Clone {
    trimmed(text).chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase())
}

fn letters(key: &str) -> impl Iterator<Item = char> + Clone {
    normalised(key).filter(|c| !matches!(c, '_' | '-'))
}

pub(super) fn is_key(typed: &str, key: &str) -> bool {
    letters(typed).eq(letters(key))
}

/// Whether `typed` was probably meant for `key`: it has a slip or two, is cut short, has a word
/// added, or is another cache's name for it.
pub(super) fn is_near(typed: &str, key: &str) -> bool {
    let (typed_len, key_len) = (letters(typed).count(), letters(key).count());
    let shared = letters(typed).zip(letters(key)).take_while(|(one, other)| one == other).count();
    is_within(letters(typed), letters(key), if key_len > 6 { 2 } else { 1 })
        || (shared >= 5 && shared == typed_len.min(key_len))
        || OTHER_NAMES.iter().any(|(other, meant)| *meant == key && is_key(typed, other))
}

/// Whether adding, dropping, changing or swapping at most `slips` characters makes two texts equal.
fn is_within<I: Iterator<Item = char> + Clone>(mut one: I, mut other: I, slips: u32) -> bool {
    loop {
        let (whole_one, whole_other) = (one.clone(), other.clone());
        let (first, second) = (one.next(), other.next());
        if first == second && first.is_some() {
            continue;
        }
        let Some(left) = slips.checked_sub(1).filter(|_| first != second) else {
            return first == second;
        };
        return is_within(one.clone(), whole_other, left)
            || is_within(whole_one, other.clone(), left)
            || is_within(one.clone(), other.clone(), left)
            || ((one.next(), other.next()) == (second, first) && is_within(one, other, left));
    }
}

/// Whether a value is a path or a compiler's flag, which no option takes.
pub(super) fn is_for_a_build(value: &str) -> bool {
    let flag = trimmed(value).strip_prefix('-');
    value.contains('/') || flag.is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
}
