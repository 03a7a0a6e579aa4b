//! What the shipped modules expect of their crates, in loom's terms and in small sizes.

pub(crate) mod sync {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence,
    };

    /// Runs a named step of a protocol, or what stands for it while it is switched off.
    macro_rules! step {
        ($name:literal, $code:expr $(,)?) => {
            $crate::sync::step!($name, $code, else ())
        };
        ($name:literal, $code:expr, else $off:expr $(,)?) => {
            if $crate::is_off($name) { $off } else { $code }
        };
    }
    pub(crate) use step;

    pub(crate) const GRANULE_BITS: u32 = 12;
    pub(crate) const LEAF_BITS: u32 = 1;
    pub(crate) const BRANCH_BITS: u32 = 1;
    pub(crate) const ROOT_BITS: u32 = 1;
    pub(crate) const READER_SEATS: usize = 1;
    pub(crate) const SLOTS: usize = 1;
    pub(crate) const RECENT: usize = 1;

    pub(crate) fn fence_after_rmw() {
        fence(std::sync::atomic::Ordering::SeqCst);
    }

    pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
        while !done() {
            loom::thread::yield_now();
        }
    }
}

pub(crate) mod barrier {
    use super::sync::fence_after_rmw as fence;
    use std::cell::Cell;

    thread_local! {
        pub(crate) static HAS_MEMBARRIER: Cell<bool> = const { Cell::new(true) };
    }

    pub(crate) fn is_asymmetric() -> bool {
        HAS_MEMBARRIER.get()
    }

    pub(crate) fn light() {
        is_asymmetric().then(fence);
    }

    pub(crate) fn careful() {
        (!is_asymmetric()).then(fence);
    }

    pub(crate) fn heavy(_pairs_with_light: bool) {
        fence();
    }
}

pub(crate) mod details {
    /// loom reports any two accesses to the key that are not ordered.
    #[derive(Default)]
    pub(crate) struct Details {
        pub(crate) key: loom::cell::Cell<u64>,
    }

    // SAFETY: loom runs one thread at a time, and checks the accesses itself.
    unsafe impl Sync for Details {}
}

pub(crate) mod pool {
    use crate::list::{Linked, List};

    #[derive(Default)]
    pub(crate) struct Pool<T: Linked>(List<T>);

    impl<T: Linked + Default> Pool<T> {
        pub(crate) fn take(&mut self) -> std::io::Result<&'static T> {
            Ok(self.0.pop_front().unwrap_or_else(|| Box::leak(Box::default())))
        }

        pub(crate) fn give(&mut self, item: &'static T) {
            self.0.push_back(item);
        }
    }
}
