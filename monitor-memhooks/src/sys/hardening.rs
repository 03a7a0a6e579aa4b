//! The protection bits of code that `/proc/self/maps` does not show, and that a patched copy of
//! the code must keep. Only aarch64 has one, which enforces the targets of branches.

use super::file::File;
use std::io;

pub(crate) const PROT_BTI: i32 = 0x10;

/// The hidden protection bits of the code at `addr`.
pub(crate) fn hardening_of(addr: usize) -> io::Result<i32> {
    const HWCAP2_BTI: libc::c_ulong = 1 << 17;
    // SAFETY: no preconditions.
    let has_bti = cfg!(target_arch = "aarch64")
        && unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_BTI != 0;
    let is_guarded = has_bti && is_guarded(&File::open(b"/proc/self/smaps")?.read_all()?, addr);
    Ok(if is_guarded { PROT_BTI } else { 0 })
}

/// Whether `smaps` says that branch targets are enforced at `addr`.
pub(crate) fn is_guarded(smaps: &[u8], addr: usize) -> bool {
    let starts_entry = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|text| usize::from_str_radix(text, 16).ok());
        Some((bounds.next()??..bounds.next()??).contains(&addr))
    };
    // A path need not be UTF-8, and comes last in its line.
    let lines = smaps.split(|&byte| byte == b'\n').filter_map(|line| line.utf8_chunks().next());
    let mut entry =
        lines.map(|line| line.valid()).skip_while(|line| starts_entry(line) != Some(true));
    let flags = entry.find_map(|line| line.strip_prefix("VmFlags:"));
    flags.is_some_and(|flags| flags.split_whitespace().any(|flag| flag == "bt"))
}
