//! Reasons that are put together at run time. A handle may show its reason after the cache has
//! closed, so each is kept for good. A process has only a few, and none is made twice.

use mrcache_process::{Published, heap};

const JOINT: &str = ", and ";

struct Reason {
    text: String,
    next: Published<Reason>,
}

static FIRST: Published<Reason> = Published::empty();

/// Says that there is a `cause`, and an `obstacle` to its remedy. Without memory it is the cause.
pub(super) fn with_obstacle(cause: &'static str, obstacle: &str) -> &'static str {
    let mut place = &FIRST;
    loop {
        let make = || {
            let text = heap::string(format_args!("{cause}{JOINT}{obstacle}")).ok()?;
            Some(place.get_or_set(heap::boxed(Reason { text, next: Published::empty() }).ok()?))
        };
        let Some(reason) = place.get().or_else(make) else { return cause };
        let rest = reason.text.strip_prefix(cause).and_then(|rest| rest.strip_prefix(JOINT));
        if rest == Some(obstacle) {
            return &reason.text;
        }
        place = &reason.next;
    }
}
