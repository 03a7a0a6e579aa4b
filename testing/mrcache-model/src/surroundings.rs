//! What the shipped modules expect of their crates, in loom's terms and in small sizes.

pub(crate) mod sync {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{
        AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence,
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
    pub(crate) const LONG_CHAIN: usize = 2;
    pub(crate) const TAG_BITS: u32 = 1;
    pub(crate) const OWN_COUNTS: usize = 1;
    pub(crate) const READER_PLACES: usize = 1;
    pub(crate) const SEAT_BITS: u32 = 0;
    pub(crate) const PROBES: usize = 1;
    pub(crate) const FIRST_RING: usize = 2;
    pub(crate) const IDLE_SCANS: u32 = 2;
    pub(crate) const SAMPLES: u64 = 1;
    pub(crate) const GENERATION: u64 = 1;

    pub(crate) fn is_generation_at_rest(generation: u64) -> bool {
        generation == GENERATION
    }

    /// A swap reads the store just before it in the word's order, so one that it has not read comes
    /// after it. loom leaves the two unordered, unless both are swaps.
    pub(crate) fn store_beside_swap(word: &AtomicUsize, value: usize) {
        word.swap(value, std::sync::atomic::Ordering::Release);
    }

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

pub(crate) mod key {
    /// loom reports any two accesses to the key that are not ordered.
    #[derive(Default)]
    pub(crate) struct KeyCell(pub(crate) loom::cell::Cell<u64>);

    // SAFETY: loom runs one thread at a time, and checks the accesses itself.
    unsafe impl Sync for KeyCell {}
}

pub(crate) mod thread {
    use std::cell::Cell;

    loom::thread_local! {
        /// A model sets it, so that one thread can seat another before that one starts.
        pub(crate) static NAME: Cell<usize> = Cell::new(1);
    }

    pub(crate) fn this_thread() -> usize {
        NAME.with(Cell::get)
    }
}

pub(crate) mod arena {
    use crate::list::{Linked, List};
    use std::io;

    /// # Safety
    /// None is needed here, where values are made by `Default`.
    pub(crate) unsafe trait Blank: Default + 'static {}

    #[derive(Default)]
    pub(crate) struct Arena;

    impl Arena {
        pub(crate) fn place<T>(&mut self, value: T) -> io::Result<&'static T> {
            Ok(Box::leak(Box::new(value)))
        }

        pub(crate) fn blank<T: Blank>(&mut self) -> io::Result<&'static T> {
            self.place(T::default())
        }

        pub(crate) fn row<T: Blank>(&mut self, len: usize) -> io::Result<&'static [T]> {
            Ok((0..len).map(|_| T::default()).collect::<Vec<T>>().leak())
        }
    }

    #[derive(Default)]
    pub(crate) struct FreeList<T: Linked>(List<T>);

    impl<T: Linked + Default> FreeList<T> {
        pub(crate) fn take(&mut self) -> io::Result<&'static T> {
            Ok(self.0.pop_front().unwrap_or_else(|| Box::leak(Box::default())))
        }

        pub(crate) fn give(&mut self, item: &'static T) {
            self.0.push_back(item);
        }
    }
}

pub(crate) mod record {
    use super::sync::AtomicUsize;
    use crate::link::Link;
    use crate::terms::AccessSet;
    use std::cell::Cell;

    #[derive(Default)]
    pub(crate) struct Seen {
        pub(crate) unsure_in: Cell<u64>,
        pub(crate) asleep_since: Cell<u64>,
        pub(crate) slot: Cell<Option<&'static AtomicUsize>>,
    }

    pub(crate) struct Record<E: 'static> {
        pub(crate) link: Link<E>,
        pub(crate) seen: Seen,
        tag: u64,
    }

    impl<E> Record<E> {
        pub(crate) fn new(tag: u64) -> Self {
            Self { link: Link::default(), seen: Seen::default(), tag }
        }

        pub(crate) fn tag(&self) -> u64 {
            self.tag
        }

        pub(crate) fn served(&self) -> AccessSet {
            AccessSet::served_by(crate::cache::ACCESS, false)
        }
    }

    // SAFETY: loom runs one thread at a time.
    unsafe impl<E> Sync for Record<E> {}
}
