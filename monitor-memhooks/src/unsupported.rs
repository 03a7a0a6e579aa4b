//! The monitor where there are no hooks: it refuses.

use monitor_core::{AddrRange, Monitor, Refusal, Role, Unwatchable};

const REASON: &str = if cfg!(target_env = "musl") {
    "musl cannot be hooked: an ending thread unmaps the very stack that a hook would run on"
} else {
    "there are hooks only for glibc on x86-64, aarch64 and ppc64le"
};

pub(crate) struct Memhooks;

impl Monitor for Memhooks {
    fn name(&self) -> &'static str {
        crate::NAME
    }

    fn rank(&self) -> Option<u32> {
        Some(100)
    }

    fn reports_reuse(&self) -> bool {
        true
    }

    fn start(&self) -> Result<(), Refusal> {
        Err(Refusal::new(REASON))
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        Err(Unwatchable::new(REASON))
    }
}
