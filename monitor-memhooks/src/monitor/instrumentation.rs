//! Tools that keep their own picture of memory and code, and must not be patched under.

use crate::refusal::because;
use crate::sys::maps::with_mappings;
use monitor_core::Refusal;
use mrcache_process::{Library, Mapping};
use std::ffi::CStr;

const SANITIZERS: [(&CStr, &str); 5] = [
    (c"__asan_init", "AddressSanitizer"),
    (c"__hwasan_init", "HWAddressSanitizer"),
    (c"__msan_init", "MemorySanitizer"),
    (c"__tsan_init", "ThreadSanitizer"),
    (c"__lsan_init", "LeakSanitizer"),
];

pub(crate) fn refuse_if_present() -> Result<(), Refusal> {
    let is_valgrinds = |mapping: &Mapping<'_>| {
        mapping.name.split(|&byte| byte == b'/').any(|name| name.starts_with(b"vgpreload_"))
    };
    let sanitizer = SANITIZERS.iter().find(|(name, _)| Library::GLOBAL.address(name).is_some());
    let tool = match sanitizer {
        Some(&(_, tool)) => tool,
        None if with_mappings(|mappings| Ok(mappings.iter().any(is_valgrinds)))? => "Valgrind",
        None => return Ok(()),
    };
    Err(because(format_args!("{tool} is running, and changes pages without going through libc"))
        .for_a_tool())
}
