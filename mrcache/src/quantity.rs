//! The values of options. The text is in lower case and has no spaces.

pub(crate) const COUNT: &str = "a whole number or `inf`";
pub(crate) const SIZE: &str = "a byte count, a size such as `512M`, `4GiB` or `1.5g`, or `inf`";
pub(crate) const SWITCH: &str = "`on` or `off`";

fn digits(text: &str) -> Option<u128> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

pub(crate) fn count(text: &str) -> Option<usize> {
    match text {
        "inf" | "infinity" | "unlimited" => Some(usize::MAX),
        _ => digits(text)?.try_into().ok(),
    }
}

/// Every unit is a power of 1024, however it is spelled.
pub(crate) fn size(text: &str) -> Option<usize> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    if matches!(unit, "" | "b") || number.is_empty() {
        return count(if unit == "b" { number } else { text });
    }
    let (prefix, suffix) = unit.split_at(1);
    let shift =
        10 * ("kmgtp".find(prefix).filter(|_| matches!(suffix, "" | "b" | "i" | "ib"))? + 1);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = digits(&[whole, fraction].concat())?.checked_mul(1 << shift)?;
    (scaled / 10_u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

pub(crate) fn switch(text: &str) -> Option<bool> {
    match text {
        "on" | "yes" | "y" | "true" | "1" => Some(true),
        "off" | "no" | "n" | "false" | "0" => Some(false),
        _ => None,
    }
}

pub(crate) fn show_count(count: usize) -> String {
    if count == usize::MAX { "inf".into() } else { count.to_string() }
}

pub(crate) fn show_size(bytes: usize) -> String {
    let mut units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    match units.find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => show_count(bytes),
    }
}

pub(crate) fn show_switch(on: bool) -> String {
    if on { "on" } else { "off" }.into()
}
