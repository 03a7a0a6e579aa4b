//! Tools that keep their own picture of memory and code, and must not be patched under.

use crate::text::mappings;
use crate::wrappers::symbol;
use monitor_core::Refusal;
use std::ffi::CStr;

const SANITIZERS: [(&CStr, &str); 5] = [
    (c"__asan_init", "AddressSanitizer"),
    (c"__hwasan_init", "HWAddressSanitizer"),
    (c"__msan_init", "MemorySanitizer"),
    (c"__tsan_init", "ThreadSanitizer"),
    (c"__lsan_init", "LeakSanitizer"),
];

pub(crate) fn refuse_if_present() -> Result<(), Refusal> {
    if let Some((_, tool)) =
        SANITIZERS.iter().find(|(name, _)| symbol(libc::RTLD_DEFAULT, name).is_some())
    {
        return Err(Refusal::new(format!(
            "{tool} is running, and changes pages without going through libc"
        )));
    }
    if mappings()?.iter().any(|mapping| mapping.path.to_string_lossy().contains("/vgpreload_")) {
        return Err(Refusal::new("Valgrind is running, and changes pages without going through libc"));
    }
    Ok(())
}
