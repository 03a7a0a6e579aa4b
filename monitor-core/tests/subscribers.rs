//! What subscribers hear, and when they stop.

use monitor_core::{
    AddrRange, Cause, Event, InlineSubscriber, Subscription, notify, subscribe, subscribe_inline,
    wait_for_delivery,
};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use testkit::{in_fork, isolated};

fn range(start: usize, len: usize) -> AddrRange {
    AddrRange::new(start, len).unwrap()
}

fn unmapped(start: usize, len: usize) -> Event {
    Event::new(range(start, len), Cause::Unmapped)
}

fn keep_notifying(event: Event) {
    thread::spawn(move || {
        loop {
            notify(event)
        }
    });
}

fn listen(range: AddrRange) -> (Subscription, impl Fn() -> Vec<Event>) {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let theirs = heard.clone();
    let subscription = subscribe(range, move |event| theirs.lock().unwrap().push(event)).unwrap();
    (subscription, move || {
        wait_for_delivery().unwrap();
        std::mem::take(&mut *heard.lock().unwrap())
    })
}

#[derive(Default)]
struct Count {
    events: AtomicUsize,
    running: AtomicUsize,
}

// SAFETY: it only changes atomics.
unsafe impl InlineSubscriber for Count {
    fn on_event(&self, _: Event) {
        self.running.fetch_add(1, SeqCst);
        self.events.fetch_add(1, SeqCst);
        self.running.fetch_sub(1, SeqCst);
    }
}

#[test]
fn both_kinds_hear_only_of_their_range() {
    isolated(|| {
        let count = Arc::new(Count::default());
        let _inline = subscribe_inline(range(100, 100), count.clone()).unwrap();
        let (_ordinary, heard) = listen(range(100, 100));
        let ours = [unmapped(199, 50), Event::new(range(0, 101), Cause::Freed), Event::ANYTHING];
        // Far more than the ring holds, so these must not even be queued.
        (0..100_000).for_each(|_| {
            [unmapped(0, 100), unmapped(200, 9), unmapped(150, 0)].into_iter().for_each(notify)
        });
        ours.into_iter().for_each(notify);
        assert_eq!((count.events.load(SeqCst), heard()), (3, ours.into()));
    });
}

#[test]
fn a_subscriber_that_falls_behind_hears_that_anything_may_have_changed() {
    isolated(|| {
        let gate = Arc::new(Barrier::new(2));
        let theirs = gate.clone();
        let stall =
            move |event| _ = (event == unmapped(0, 1)).then(|| [theirs.wait(), theirs.wait()]);
        let _slow = subscribe(range(0, 1), stall).unwrap();
        let (_subscription, heard) = listen(range(1, 1 << 20));
        notify(unmapped(0, 1));
        gate.wait();
        (1..10_000).for_each(|at| notify(unmapped(at, 1)));
        gate.wait();
        assert_eq!(heard(), [Event::ANYTHING]);
        notify(unmapped(7, 1));
        assert_eq!(heard(), [unmapped(7, 1)]);
    });
}

#[test]
fn events_from_many_threads_arrive_whole() {
    isolated(|| {
        let (_subscription, heard) = listen(AddrRange::ALL);
        for _ in 0..5 {
            let publish =
                |first: usize| (first..first + 1000).for_each(|at| notify(unmapped(at, at + 1)));
            thread::scope(|scope| {
                (0..4).for_each(|index| _ = scope.spawn(move || publish(index * 1000)))
            });
            let mut events = heard();
            events.sort_by_key(|event| event.range().start());
            assert!(events.into_iter().eq((0..4000).map(|at| unmapped(at, at + 1))));
        }
    });
}

#[test]
fn unsubscribing_waits_for_a_running_subscriber() {
    isolated(|| {
        let (gate, finished) = (Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
        let (their_gate, their_flag) = (gate.clone(), finished.clone());
        let subscription = subscribe(AddrRange::ALL, move |_| {
            their_gate.wait();
            thread::sleep(std::time::Duration::from_millis(100));
            their_flag.store(true, SeqCst);
        });
        notify(unmapped(0, 1));
        gate.wait();
        drop(subscription);
        assert!(finished.load(SeqCst));
    });
}

#[test]
fn an_inline_subscriber_is_silent_once_unsubscribed() {
    isolated(|| {
        keep_notifying(unmapped(0, 1));
        for _ in 0..200 {
            let count = Arc::new(Count::default());
            drop(subscribe_inline(AddrRange::ALL, count.clone()));
            let events = count.events.load(SeqCst);
            assert_eq!((count.running.load(SeqCst), Arc::strong_count(&count)), (0, 1));
            thread::yield_now();
            assert_eq!(count.events.load(SeqCst), events);
        }
    });
}

#[test]
fn a_subscriber_may_subscribe_unsubscribe_itself_and_panic() {
    isolated(|| {
        static OWN: Mutex<Option<Subscription>> = Mutex::new(None);
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                panic!("on purpose, when it is dropped");
            }
        }
        let bomb = Bomb;
        let subscription = subscribe(AddrRange::ALL, move |_| {
            let _ = &bomb;
            CALLS.fetch_add(1, SeqCst);
            drop((OWN.lock().unwrap().take(), subscribe(AddrRange::ALL, |_| {})));
            wait_for_delivery().unwrap();
            panic!("on purpose");
        });
        *OWN.lock().unwrap() = subscription.ok();
        let (_other, heard) = listen(AddrRange::ALL);
        [1, 2].into_iter().for_each(|at| notify(unmapped(at, 1)));
        assert_eq!((heard().len(), CALLS.load(SeqCst)), (2, 1));
    });
}

#[test]
fn a_subscriber_that_renews_itself_hears_an_event_once() {
    static OWN: Mutex<Option<Subscription>> = Mutex::new(None);
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    fn renew(_: Event) {
        if CALLS.fetch_add(1, SeqCst) < 100 {
            *OWN.lock().unwrap() = subscribe(AddrRange::ALL, renew).ok();
        }
    }
    isolated(|| {
        renew(Event::ANYTHING);
        [1, 2].into_iter().for_each(|at| notify(unmapped(at, 1)));
        wait_for_delivery().unwrap();
        assert_eq!(CALLS.load(SeqCst), 3);
    });
}

#[test]
fn a_forked_child_is_told_what_it_may_have_missed() {
    isolated(|| {
        let (_subscription, heard) = listen(range(0, 100));
        heard();
        keep_notifying(unmapped(500, 1));
        for _ in 0..20 {
            in_fork(|| {
                notify(unmapped(1, 1));
                assert_eq!(heard(), [Event::ANYTHING]);
                drop(listen(range(0, 1))); // It would wait for ever for the parent's reader.
                notify(unmapped(2, 1));
                assert_eq!(heard(), [unmapped(2, 1)]);
            });
        }
    });
}

#[test]
fn thousands_of_subscribers_each_hear_just_their_own_as_they_come_and_go() {
    isolated(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut live: Vec<(AddrRange, Arc<Count>, usize, Subscription)> = Vec::new();
        for round in 0..60 {
            for _ in 0..rng.usize(..if round < 40 { 200 } else { 20 }) {
                let wanted = range(rng.usize(..100_000), rng.usize(..3000));
                let count = Arc::new(Count::default());
                let theirs = count.clone();
                let subscription = match rng.bool() {
                    true => subscribe_inline(wanted, theirs),
                    false => subscribe(wanted, move |event| theirs.on_event(event)),
                };
                live.push((wanted, count, 0, subscription.unwrap()));
            }
            for _ in 0..rng.usize(..=live.len() / if round < 40 { 30 } else { 2 }) {
                let (_, count, _, subscription) = live.swap_remove(rng.usize(..live.len()));
                drop(subscription);
                assert_eq!(Arc::strong_count(&count), 1, "the subscriber has been dropped");
            }
            let event = unmapped(rng.usize(..100_000), rng.usize(..20_000));
            notify(event);
            wait_for_delivery().unwrap();
            for (wanted, count, expected, _) in &mut live {
                *expected += usize::from(wanted.overlaps(event.range()));
                assert_eq!(count.events.load(SeqCst), *expected);
            }
        }
    });
}

#[test]
fn a_subscriber_that_is_ended_by_an_earlier_one_is_not_called() {
    isolated(|| {
        static ALL: Mutex<Vec<Subscription>> = Mutex::new(Vec::new());
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let end_all = |_| {
            CALLS.fetch_add(1, SeqCst);
            ALL.lock().unwrap().clear();
        };
        ALL.lock().unwrap().extend((0..50).map(|at| subscribe(range(at, 1), end_all).unwrap()));
        let (_last, heard) = listen(range(99, 1));
        notify(unmapped(0, 100));
        assert_eq!((heard().len(), CALLS.load(SeqCst)), (1, 1));
    });
}

#[test]
fn more_threads_than_have_named_places_publish_at_once() {
    struct Meet(AtomicUsize);
    // SAFETY: it waits only for the test's other threads, which hold no lock.
    unsafe impl InlineSubscriber for Meet {
        fn on_event(&self, _: Event) {
            self.0.fetch_add(1, SeqCst);
            testkit::eventually("all are inside", || self.0.load(SeqCst) == 20);
        }
    }
    isolated(|| {
        let subscription = subscribe_inline(AddrRange::ALL, Meet(0.into())).unwrap();
        thread::scope(|scope| (0..20).for_each(|_| _ = scope.spawn(|| notify(unmapped(0, 1)))));
        drop(subscription);
    });
}

#[test]
fn ranges_never_wrap() {
    let page = monitor_core::page_size();
    assert_eq!(AddrRange::new(2, usize::MAX - 1), None);
    assert_eq!(AddrRange::saturating(2, usize::MAX).to_pages(), AddrRange::ALL);
    assert_eq!(range(page - 1, 2).to_pages(), range(0, 2 * page));
    assert!(range(page + 1, 0).to_pages().is_empty());
}
