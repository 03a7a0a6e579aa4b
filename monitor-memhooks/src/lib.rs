#![doc = include_str!("../README.md")]

// Each folder uses only those above it in this list:
//
// - `arch` knows the processor: where system calls are in its code, and how to jump out of one.
// - `sys` asks the kernel and the dynamic loader, without passing through the hooks.
// - `hook` runs in place of a hooked call, and publishes the events. It is the event path.
// - `patch` finds the code that needs hooks, and puts them in.
// - `survey` looks through all other code for system calls of its own, and has them patched.
//   The hooks call it, through a pointer, when the loader maps a library.
// - `monitor` decides when to patch, and checks that the hooks work.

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
        mod hook;
        mod monitor;
        mod patch;
        mod refusal;
        mod survey;
        mod sys;
    }
    _ => {
        #[path = "unsupported.rs"]
        mod monitor;
    }
}

const NAME: &str = "memhooks";

/// The `memhooks` monitor.
pub static MONITOR: &dyn Monitor = &monitor::Memhooks;
