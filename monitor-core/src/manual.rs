//! The monitor that believes the program: it sees only what is passed to [`report`].

use crate::{AddrRange, Cause, Event, Monitor, Refusal, Role, Unwatchable, notify};

/// The `manual` monitor. Choosing it is a promise to [`report`] every change to cached memory.
pub static MONITOR: &dyn Monitor = &Manual;

struct Manual;

impl Monitor for Manual {
    fn name(&self) -> &'static str {
        "manual"
    }

    fn start(&self) -> Result<(), Refusal> {
        Ok(())
    }

    fn watch(&self, _range: AddrRange, _role: Role) -> Result<(), Unwatchable> {
        Ok(())
    }
}

/// Tells every subscriber that `range` is being freed. Call it before the address can be reused.
///
/// It works beside any other monitor, and is safe inside an allocator or a signal handler.
#[inline]
pub fn report(range: AddrRange) {
    notify(Event::new(range, Cause::Freed));
}
