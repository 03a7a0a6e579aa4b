//! The monitor on a processor for which there are no hooks: it refuses.

use monitor_core::{AddrRange, Monitor, Refusal, Role, Unwatchable};

const REASON: &str = "there are hooks only for Linux on x86-64, aarch64 and ppc64le";

pub(crate) struct Memhooks;

impl Monitor for Memhooks {
    fn name(&self) -> &'static str {
        crate::NAME
    }

    fn start(&self) -> Result<(), Refusal> {
        Err(Refusal::new(REASON))
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        Err(Unwatchable::new(REASON))
    }
}
