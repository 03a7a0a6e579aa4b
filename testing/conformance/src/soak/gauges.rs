//! What the kernel says that this process uses.

use std::fs;

/// A line of `/proc/self/status`, which for memory is in KiB.
fn status(field: &str) -> u64 {
    let text = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    value.and_then(|value| value.parse().ok()).expect("the kernel reports it")
}

pub(super) fn resident_kib() -> u64 {
    status("RssAnon:")
}

pub(super) fn pinned_kib() -> u64 {
    status("VmPin:")
}

pub(super) fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").expect("/proc is mounted").count()
}
