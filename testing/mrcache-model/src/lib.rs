//! Runs the shipped lock-free code under loom. Each model passes as the code stands. With any
//! one of the steps that it lists switched off, it must find a data race or fail its own assertion.
//!
//! The models assume of `membarrier` what its manual promises: paired with a compiler fence in
//! another thread, it orders as two sequentially consistent fences do. loom has no such call,
//! so both sides use that fence.
#![cfg(test)]

extern crate self as monitor_core;
extern crate self as mrcache_process;

/// Includes shipped sources as they are. Each step that a protocol's argument rests on is named
/// in them with `step!`, which here can switch it off.
macro_rules! shipped {
    ($($name:ident: $path:literal,)*) => {$(
        #[path = $path]
        #[allow(unused, unfulfilled_lint_expectations, clippy::all)]
        mod $name;
    )*};
}

shipped! {
    range: "../../../monitor-range/src/lib.rs",
    readers: "../../../mrcache-process/src/lockfree/readers.rs",
    member: "../../../monitor-core/src/subscribers/member.rs",
    access: "../../../mrcache/src/terms/access.rs",
    link: "../../../mrcache/src/base/link.rs",
    list: "../../../mrcache/src/base/list.rs",
    index: "../../../mrcache/src/index/mod.rs",
}

mod cache;
mod checker;
mod counts;
mod events;
mod holds;
mod subscribers;
mod surroundings;

use checker::{check, is_off};
use range::AddrRange;
use readers::{Grace, Readers};
use surroundings::{record, sync, thread::this_thread};

mod base {
    pub(crate) use crate::surroundings::{arena, barrier, key, sync};
    pub(crate) use crate::{link, list};
}

mod terms {
    pub(crate) use crate::access::{Access, AccessSet};
}
