#![doc = include_str!("../README.md")]

// A patched site jumps to a trampoline (`patch`), which enters the processor's stub (`arch`),
// which calls `intercept`. That and what it uses (`changes`, `kernel`, `tripwire`) are the event
// path. The rest runs at start, and again whenever `guard` finds that libc's code has changed.

use monitor_core::Monitor;

cfg_select! {
    all(
        target_os = "linux",
        target_env = "gnu",
        target_pointer_width = "64",
        target_endian = "little",
        any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "powerpc64"),
    ) => {
        mod arch;
        mod call;
        mod changes;
        mod file;
        mod guard;
        mod instrumentation;
        mod intercept;
        mod kernel;
        mod loader;
        mod maps;
        mod monitor;
        mod patch;
        mod refusal;
        mod scratch;
        mod selftest;
        mod text;
        mod tripwire;
        mod wrappers;
    }
    _ => {
        #[path = "unsupported.rs"]
        mod monitor;
    }
}

const NAME: &str = "memhooks";

/// The `memhooks` monitor.
pub static MONITOR: &dyn Monitor = &monitor::Memhooks;
