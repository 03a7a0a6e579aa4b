//! Caches whose entries are real io_uring pins.

use crate::recorder::monitored;
use conformance::{UringJudge, is_fresh};
use monitor_core::AddrRange;
use mrcache::{Cache, Config, Registrar};
use uring_reg::Uring;

/// Every way to run `uffd`.
pub const SETS: [&str; 3] = ["monitors=uffd", "monitors=memhooks+uffd", "strict=on"];

pub fn open<R: Registrar>(registrar: R, options: &str) -> Cache<R> {
    Cache::new(registrar, Config::default().with_options(options).unwrap()).unwrap()
}

/// Runs `body` where both userfaultfd and io_uring work. No hook is in place yet.
pub fn with_pins(body: impl FnOnce()) {
    monitored(|| match Uring::new() {
        Ok(_) => body(),
        Err(why) => testkit::skip(&why.to_string()),
    });
}

/// Runs `body` under each set, in a process each.
pub fn under_each_set(body: impl Fn(&Cache<Uring>)) {
    with_pins(|| {
        for set in SETS {
            println!("{set}");
            testkit::in_fork(|| body(&open(Uring::new().unwrap(), set)));
        }
    });
}

/// Asserts that the kernel sees new bytes through the registration that the cache gives.
#[track_caller]
pub fn assert_fresh(cache: &Cache<Uring>, range: AddrRange) {
    // SAFETY: the pages are the test's own, and nothing else points into them.
    let bytes = unsafe { std::slice::from_raw_parts_mut(range.start() as *mut u8, range.len()) };
    assert!(is_fresh(&UringJudge, cache, bytes), "stale: {range}");
}

/// Asserts that two requests are fresh, and that the second is a hit.
#[track_caller]
pub fn assert_cached(cache: &Cache<Uring>, range: AddrRange) {
    assert_fresh(cache, range);
    let hits = cache.counters().hits;
    assert_fresh(cache, range);
    assert_eq!(cache.counters().hits, hits + 1, "not cached: {range}");
}
