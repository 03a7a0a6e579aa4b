//! A memory monitor for CUDA allocations.

use monitor_core::{AddrRange, Monitor, Refusal, Role, Unwatchable};

/// The `cuda` monitor.
pub static MONITOR: &dyn Monitor = &Unbuilt;

struct Unbuilt;

impl Monitor for Unbuilt {
    fn name(&self) -> &'static str {
        "cuda"
    }
    fn start(&self) -> Result<(), Refusal> {
        Err(Refusal::new("not built yet"))
    }
    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        Err(Unwatchable::new("not built yet"))
    }
}
