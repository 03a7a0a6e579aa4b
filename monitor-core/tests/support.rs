//! What monitors share, used by several at once.

use monitor_core::AddrRange;
use monitor_core::support::{before_munmap, hold_hits, make_harmless_ring, on_munmap};
use mrcache_process::{generation, is_generation, is_generation_at_rest};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{in_fork, isolated};

#[test]
fn hits_are_held_until_the_last_monitor_has_published() {
    isolated(|| {
        // A monitor may be at work before anyone has taken the process's generation.
        let ours = hold_hits(|| {
            let ours = generation();
            std::thread::spawn(|| hold_hits(|| ())).join().unwrap();
            assert!(is_generation(ours) && !is_generation_at_rest(ours));
            in_fork(|| assert!(generation() != ours && is_generation_at_rest(generation())));
            ours
        });
        assert!(is_generation_at_rest(ours));
        std::panic::catch_unwind(|| hold_hits(|| panic!("on purpose"))).unwrap_err();
        assert!(is_generation_at_rest(ours));
    });
}

#[test]
fn a_panic_while_making_a_harmless_ring_hides_no_later_ring() {
    let make = || -> Result<std::fs::File, ()> {
        assert!(mrcache_process::is_making_harmless_ring());
        std::panic::resume_unwind(Box::new(7))
    };
    let panic = std::panic::catch_unwind(|| make_harmless_ring(make)).unwrap_err();
    assert!(panic.is::<i32>() && !mrcache_process::is_making_harmless_ring());
}

#[test]
fn each_listener_hears_of_an_unmapping_once() {
    static HEARD: AtomicUsize = AtomicUsize::new(0);
    fn listener<const BIT: usize>(range: AddrRange) {
        HEARD.fetch_add(range.len() << BIT, SeqCst);
    }
    isolated(|| {
        let (first, second) = (listener::<0> as fn(_), listener::<4> as fn(_));
        // SAFETY: they only change an atomic.
        assert!([first, second, first].into_iter().all(|it| unsafe { on_munmap(it) }));
        before_munmap(AddrRange::saturating(0, 1));
        assert_eq!(HEARD.load(SeqCst), 0x11);
    });
}
