//! Holders against the thread that has the cache's lock, which reclaims and evicts.

use crate::base::barrier::HAS_MEMBARRIER;
use crate::cache::{ACCESS, Cache, leak, pages};
use crate::check;
use crate::index::{AfterRelease, Entry, Hold, Scanner, Writer};
use crate::surroundings::thread::NAME;
use crate::sync::GENERATION;
use loom::thread::{JoinHandle, spawn};
use std::cell::Cell;

/// The name of the thread that has the seat. The one with the lock has another.
const SEATED: usize = 2;

/// A cache with one live entry and one seat.
struct Scene {
    cache: &'static Cache,
    entry: &'static Entry,
    scanner: Scanner,
}

/// A thread that makes requests. It counts the releases that have queued the entry again.
struct User {
    cache: &'static Cache,
    requeued: Cell<usize>,
}

impl Scene {
    fn new() -> Self {
        let cache: &Cache = leak();
        let entry = cache.add(&mut Writer::default(), pages(0, 4));
        let mut scanner = Scanner::new(cache.index.seats(), GENERATION);
        let own = NAME.with(|name| name.replace(SEATED));
        assert!(scanner.seat_this_thread().is_some());
        NAME.with(|name| name.set(own));
        Self { cache, entry, scanner }
    }

    /// Runs `holder` on the seated thread, which then reads the key and lets go.
    fn spawn(&self, holder: fn(&User) -> Option<Hold>) -> JoinHandle<usize> {
        let user = User { cache: self.cache, requeued: Cell::new(0) };
        spawn(move || {
            NAME.with(|name| name.set(SEATED));
            if let Some(hold) = holder(&user) {
                user.finish(hold);
            }
            user.requeued.get()
        })
    }

    /// Takes the steps of the backlog on the queued entry, and returns whether it has claimed it.
    fn reclaim(&mut self) -> bool {
        self.scanner.sample(self.entry);
        self.scanner.settle([self.entry].into_iter());
        let mut is_claimed = self.scanner.claim_queued(self.entry);
        if !is_claimed {
            self.scanner.park(&mut [Some(self.entry)], |_| is_claimed = true);
        }
        is_claimed.then(|| self.deregister()).is_some()
    }

    fn evict(&mut self) {
        if self.scanner.claim_live(self.entry) {
            self.deregister();
        }
    }

    fn deregister(&self) {
        self.entry.key().0.set(u64::MAX);
    }

    /// Makes a scan for the sake of some other entry.
    fn scan(&mut self) {
        let other = self.cache.pending(pages(4, 1));
        assert!(other.life().go_live() && Hold::counted(other).release().is_none());
        assert!(self.scanner.claim_live(other));
    }

    /// Retires the entry. Either that reclaims it, or the user's release queues it again.
    fn retire_beside(mut self, user: JoinHandle<usize>) {
        self.cache.event(pages(0, 1));
        assert_eq!(self.cache.index.take_queued().count(), 1);
        let is_claimed = self.reclaim();
        let requeued = user.join().unwrap();
        assert_eq!(usize::from(is_claimed) + requeued, 1);
        assert!(is_claimed || self.reclaim());
    }
}

impl User {
    fn quick_hit(&self) -> Option<Hold> {
        let give_up = |late: Option<Hold>| late.map(|hold| self.release(hold));
        self.cache.index.hit_quickly(0, 1, 0, ACCESS).map_err(give_up).ok()
    }

    /// A hit through the thread's seat if it has one, and otherwise by count.
    fn hit(&self) -> Option<Hold> {
        let index = &self.cache.index;
        index.hold(
            index.seats().own(),
            pages(0, 1),
            (0, ACCESS),
            |_| true,
            |late| self.release(late),
        )
    }

    fn release(&self, hold: Hold) {
        let is_queued = hold.release().is_some_and(|(_, next)| next == AfterRelease::Enqueue);
        self.requeued.set(self.requeued.get() + usize::from(is_queued));
    }

    fn finish(&self, hold: Hold) {
        assert_eq!(hold.entry().key().0.get(), 0);
        self.release(hold);
    }
}

/// The key must not go while it is held, and the entry must be reclaimed exactly once.
fn against_the_reclaimer(holder: fn(&User) -> Option<Hold>) {
    let scene = Scene::new();
    let user = scene.spawn(holder);
    scene.retire_beside(user);
}

#[test]
fn a_quick_hit_keeps_its_entry_from_the_reclaimer() {
    let steps = [
        "holder's barrier",
        "releaser's barrier",
        "reclaimer's barrier",
        "quick recheck",
        "note of the scan",
        "look at the phase",
    ];
    check(|| against_the_reclaimer(User::quick_hit), &steps);
}

#[test]
fn without_membarrier_hits_and_releases_pass_fences() {
    HAS_MEMBARRIER.set(false);
    let model = || against_the_reclaimer(|user| user.quick_hit().or_else(|| user.hit()));
    check(model, &["quick recheck", "releaser's fence"]);
    check(|| against_the_reclaimer(User::hit), &["holder's fence"]);
}

#[test]
fn a_clone_takes_over_from_a_slot() {
    let model = || {
        against_the_reclaimer(|user| {
            let hold = user.hit()?;
            let clone = hold.duplicate();
            user.release(hold);
            Some(clone)
        })
    };
    check(model, &["recheck", "clone's count"]);
}

#[test]
fn a_counted_hit_needs_no_barrier() {
    let model = || {
        against_the_reclaimer(|user| {
            NAME.with(|name| name.set(SEATED + 1));
            user.hit()
        })
    };
    check(model, &[]);
}

#[test]
fn a_handle_may_be_released_by_a_thread_that_has_no_seat() {
    let model = || {
        let scene = Scene::new();
        NAME.with(|name| name.set(SEATED));
        let user = User { cache: scene.cache, requeued: Cell::new(0) };
        let hold = user.quick_hit().unwrap();
        scene.retire_beside(spawn(move || {
            user.finish(hold);
            user.requeued.get()
        }));
    };
    check(model, &["barrier for releases"]);
}

#[test]
fn eviction_takes_no_entry_that_a_hit_has_put_in_a_slot_again() {
    let model = || {
        let mut scene = Scene::new();
        let user = scene.spawn(|user| {
            user.finish(user.hit()?);
            user.quick_hit()
        });
        scene.evict();
        user.join().unwrap();
    };
    check(model, &["look at the samples", "recheck", "reclaimer's barrier"]);
}

/// The second scan puts the seat to sleep, and the one for the eviction passes over it.
fn against_sleep(holder: fn(&User) -> Option<Hold>) {
    let mut scene = Scene::new();
    scene.scan();
    let user = scene.spawn(holder);
    scene.scan();
    scene.evict();
    user.join().unwrap();
}

#[test]
fn nothing_stays_unseen_in_a_seat_that_falls_asleep() {
    check(|| against_sleep(User::quick_hit), &["quick look at the seat"]);
    check(|| against_sleep(User::hit), &["look at the seat"]);
}

/// The first scans put the seat to sleep, and the later ones pass over it.
fn holding_through_many_scans(thread: usize) {
    let mut scene = Scene::new();
    let user = User { cache: scene.cache, requeued: Cell::new(0) };
    let own = NAME.with(|name| name.replace(thread));
    let hold = user.hit().unwrap();
    NAME.with(|name| name.set(own));
    for _ in 0..5 {
        scene.scan();
        scene.evict();
    }
    let user = spawn(move || user.finish(hold));
    scene.evict();
    user.join().unwrap();
}

#[test]
fn a_handle_that_is_held_for_long_is_not_forgotten() {
    check(|| holding_through_many_scans(SEATED), &["note on a sleeping seat"]);
    check(|| holding_through_many_scans(SEATED + 1), &["look at the count"]);
}
