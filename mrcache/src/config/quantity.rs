//! The values of options.

use super::spelling::{normalised, trimmed};
use std::fmt;

pub(super) const COUNT: &str = "a whole number or `inf`";
pub(super) const SIZE: &str = "a byte count, a size such as `512M`, `4GiB` or `1.5g`, or `inf`";
pub(super) const SWITCH: &str = "`on` or `off`";

fn digits(bytes: impl Iterator<Item = u8>) -> Option<u128> {
    let mut values = bytes.map(|byte| char::from(byte).to_digit(10).map(u128::from));
    let first = values.next()??;
    values.try_fold(first, |number, digit| number.checked_mul(10)?.checked_add(digit?))
}

/// The digits of a whole number. Spaces, underscores or commas may part it into thousands, and no
/// other way, because `1 5G` could mean 1.5 GiB as well as 15.
fn ungrouped(number: &str) -> Option<impl Iterator<Item = u8>> {
    let groups = number.split(|c: char| c.is_whitespace() || matches!(c, '_' | ','));
    let mut lengths = groups.clone().map(str::len);
    let first = lengths.next()?;
    lengths.all(|len| len == 3 && (1..=3).contains(&first)).then(|| groups.flat_map(str::bytes))
}

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| normalised(text).eq(word.chars()))
}

pub(super) fn count(text: &str) -> Option<usize> {
    if is_one_of(text, &["inf", "infinity", "unlimited"]) {
        return Some(usize::MAX);
    }
    digits(ungrouped(trimmed(text))?)?.try_into().ok()
}

/// Every unit is a power of 1024, however it is spelled.
pub(super) fn size(text: &str) -> Option<usize> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let number = trimmed(number);
    if number.is_empty() {
        return count(text);
    }
    if is_one_of(unit, &["", "b", "byte", "bytes"]) {
        return count(number);
    }
    // Before a unit, as in `1,500G`, a comma could be a decimal one.
    let (prefix, suffix) = unit.split_at(1);
    if number.contains(',') || !is_one_of(suffix, &["", "b", "i", "ib"]) {
        return None;
    }
    let shift = 10 * ("kmgtp".find(normalised(prefix).next()?)? + 1);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = digits(ungrouped(whole)?.chain(fraction.bytes()))?.checked_mul(1 << shift)?;
    (scaled / 10_u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

/// The text is in lower case and has no spaces.
pub(super) fn switch(text: &str) -> Option<bool> {
    match text {
        "on" | "yes" | "y" | "true" | "1" => Some(true),
        "off" | "no" | "n" | "false" | "0" => Some(false),
        _ => None,
    }
}

pub(super) fn show_count(f: &mut fmt::Formatter<'_>, count: usize) -> fmt::Result {
    if count == usize::MAX { f.write_str("inf") } else { write!(f, "{count}") }
}

pub(super) fn show_size(f: &mut fmt::Formatter<'_>, bytes: usize) -> fmt::Result {
    let mut units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    match units.find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => write!(f, "{}{unit}", bytes >> shift),
        None => show_count(f, bytes),
    }
}

pub(super) fn show_switch(f: &mut fmt::Formatter<'_>, on: bool) -> fmt::Result {
    f.write_str(if on { "on" } else { "off" })
}
