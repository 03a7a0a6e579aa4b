//! Runs the shipped lock-free code under loom. Each model passes as the code stands, and fails
//! when any one of the steps that it lists is switched off.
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
mod counts;
mod events;
mod holds;
mod subscribers;
mod surroundings;

use range::AddrRange;
use readers::{Grace, Readers, Reading};
use std::cell::Cell;
use std::sync::RwLock;
use surroundings::{record, sync};

mod base {
    pub(crate) use crate::surroundings::{barrier, key, pool, sync, thread};
    pub(crate) use crate::{link, list};
}

mod terms {
    pub(crate) use crate::access::{Access, AccessSet};
}

thread_local! {
    /// loom runs all of a model's threads on the test's own.
    static OFF: Cell<&'static str> = const { Cell::new("") };
}

fn is_off(step: &str) -> bool {
    OFF.get() == step
}

/// Checks that `model` holds, and that it needs each of `steps`.
fn check(model: fn(), steps: &[&'static str]) {
    /// loom swaps the panic hook as it goes, so a child must not be forked while a model runs.
    static EXPLORING: RwLock<()> = RwLock::new(());
    let explore = || {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = builder.preemption_bound.or(Some(3));
        builder.check(model);
    };
    let exploring = EXPLORING.read();
    explore();
    drop(exploring);
    for step in steps {
        // loom cannot always unwind from a failure, so each gets a process to end.
        // SAFETY: the child only computes, and glibc's allocator works after a fork.
        let status = unsafe {
            let alone = EXPLORING.write();
            let child = libc::fork();
            if child == 0 {
                std::panic::set_hook(Box::new(|_| libc::_exit(1)));
                OFF.set(step);
                explore();
                libc::_exit(0);
            }
            drop(alone);
            let mut status = 0;
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            status
        };
        assert_eq!(status, 1 << 8, "the model does not fail without the {step}");
    }
}
