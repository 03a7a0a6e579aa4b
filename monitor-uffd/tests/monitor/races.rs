//! Orders of events that a plain design gets wrong, forced by holding the reader up.

use crate::memory::{anonymous, discard, map_over, part, try_map, unmap};
use crate::pins::open;
use crate::recorder::monitored;
use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE};
use monitor_core::{
    AddrRange, Event, InlineSubscriber, Role, Subscription, page_size, subscribe_inline,
};
use monitor_uffd::MONITOR;
use mrcache::{Access, Capabilities, Registrar, RegistrarError, Request};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use testkit::eventually;

/// Keeps the reader from finishing with an event on one page until it is opened.
#[derive(Default)]
struct Gate {
    reached: AtomicBool,
    open: AtomicBool,
    passed: AtomicUsize,
}

// SAFETY: it waits, which stands for a descheduled reader, but for nothing that an unmapper holds.
unsafe impl InlineSubscriber for Gate {
    fn on_event(&self, _: Event) {
        self.reached.store(true, SeqCst);
        while !self.open.load(SeqCst) {
            thread::sleep(Duration::from_micros(200));
        }
        self.passed.fetch_add(1, SeqCst);
    }
}

fn gated(page: AddrRange) -> (Arc<Gate>, Subscription) {
    MONITOR.watch(page, Role::Sole).unwrap();
    let gate = Arc::new(Gate::default());
    (gate.clone(), subscribe_inline(page, gate).unwrap())
}

#[test]
fn a_hit_does_not_pass_the_reader_between_read_and_publish() {
    monitored(|| {
        let page = anonymous(1);
        let (gate, _subscription) = gated(page);
        unmap(page);
        let settled = MONITOR.settle(Role::Backup);
        gate.open.store(true, SeqCst);
        assert!(!settled, "the call had returned, and nobody had heard");
        eventually("it settles", || MONITOR.settle(Role::Backup));
        assert_eq!(gate.passed.load(SeqCst), 1);
    });
}

#[test]
fn an_address_reused_before_its_event_is_read_does_not_settle() {
    monitored(|| {
        for role in [Role::Sole, Role::Strict] {
            // The page lies between two others, so that no other `mmap` here fits in its place.
            let (decoy, page) = (anonymous(1), anonymous(1));
            let ((first, _a), (second, _b)) = (gated(decoy), gated(page));
            discard(decoy);
            eventually("the reader is held", || first.reached.load(SeqCst));
            thread::scope(|scope| {
                scope.spawn(|| unmap(page));
                let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
                eventually("the address is free", || {
                    try_map(page.start(), page.len(), flags, -1).is_ok()
                });
                scope.spawn(|| {
                    for gate in [&first, &second] {
                        thread::sleep(Duration::from_millis(30));
                        gate.open.store(true, SeqCst);
                    }
                });
                eventually("it settles", || MONITOR.settle(role));
                assert_eq!(second.passed.load(SeqCst), 1);
            });
        }
    });
}

#[test]
fn a_request_is_not_rounded_out_over_pages_whose_discard_has_just_been_announced() {
    const UNIT: usize = 16;
    struct Aligned;
    impl Registrar for Aligned {
        type Key = AddrRange;
        fn register(&self, request: &Request) -> Result<AddrRange, RegistrarError> {
            Ok(request.range())
        }
        fn deregister(&self, _: AddrRange) -> Result<(), RegistrarError> {
            Ok(())
        }
        fn capabilities(&self) -> Capabilities {
            Capabilities::new().alignment(UNIT * page_size())
        }
    }
    monitored(|| {
        let cache = open(Aligned, "monitors=uffd");
        let start = anonymous(2 * UNIT).start().next_multiple_of(UNIT * page_size());
        let unit = AddrRange::saturating(start, UNIT * page_size());
        let registered_for = |page| {
            cache.flush().unwrap();
            *cache.acquire_addr(part(unit, page, 1).start(), 1, Access::LOCAL_WRITE).unwrap().key()
        };
        assert_eq!(registered_for(5), unit);
        for discarded in [0, 6] {
            // The monitor cannot tell when the pages have gone, so this stands for the moment before.
            // A thread that loses the processor for long may come too late to see that.
            eventually("the request is left as it is", || {
                discard(part(unit, discarded, 1));
                registered_for(5) == part(unit, 5, 1)
            });
            assert_eq!(registered_for(discarded), unit, "its own discard has returned");
            eventually("the discard is over", || registered_for(5) == unit);
        }
    });
}

#[test]
fn a_watch_holds_while_the_rest_of_the_mapping_changes() {
    monitored(|| {
        let range = anonymous(8);
        let (page, rest) = (part(range, 0, 1), part(range, 1, 7));
        let (gate, _subscription) = gated(page);
        gate.open.store(true, SeqCst);
        let changer = thread::spawn(move || (0..2000).for_each(|_| _ = map_over(rest)));
        let mut unmaps = 0;
        while !changer.is_finished() {
            map_over(page);
            unmaps += 1;
            eventually("it settles", || MONITOR.settle(Role::Backup));
            assert!(gate.passed.swap(0, SeqCst) > 0, "unmap {unmaps} went unseen");
            MONITOR.watch(page, Role::Sole).unwrap();
        }
    });
}

#[test]
fn it_settles_while_many_threads_watch_and_unmap_without_pause() {
    monitored(|| {
        let (stop, unmaps) = (AtomicBool::new(false), AtomicUsize::new(0));
        let settled = thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let page = anonymous(1);
                    while !stop.load(SeqCst) {
                        MONITOR.watch(page, Role::Sole).unwrap();
                        map_over(page);
                        unmaps.fetch_add(1, SeqCst);
                    }
                });
            }
            let settled = (0..20).all(|_| {
                let before = unmaps.load(SeqCst);
                eventually("the threads go on", || unmaps.load(SeqCst) > before + 50);
                // On a loaded machine one wait may fail, and then the next second's do too.
                (0..10).any(|_| {
                    MONITOR.settle(Role::Sole) || {
                        thread::sleep(Duration::from_secs(1));
                        false
                    }
                })
            });
            stop.store(true, SeqCst);
            settled
        });
        assert!(settled);
    });
}
