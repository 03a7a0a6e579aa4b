//! Canonical holds that their thread counts, against the reclaimer and against other releasers.

use crate::cache::{ACCESS, Cache, leak, pages};
use crate::check;
use crate::index::{AfterRelease, Canonical, Entry, Hold, Scanner, Writer};
use crate::surroundings::thread::NAME;
use crate::sync::GENERATION;
use loom::sync::Mutex;
use loom::thread::spawn;

/// The name of the thread that has the seat.
const SEATED: usize = 2;

/// A cache with one live entry, and one seat whose counts are running.
struct Scene {
    cache: &'static Cache,
    entry: &'static Entry,
    scanner: Mutex<Scanner>,
}

impl Scene {
    /// The calling thread gets the seat.
    fn new() -> &'static Self {
        NAME.with(|name| name.set(SEATED));
        let cache: &Cache = leak();
        let entry = cache.add(&mut Writer::default(), pages(0, 4));
        let mut scanner = Scanner::new(cache.index.seats(), GENERATION);
        assert!(scanner.seat_this_thread().is_some());
        scanner.start_own_counts();
        Box::leak(Box::new(Self { cache, entry, scanner: Mutex::new(scanner) }))
    }

    fn hit(&self) -> Hold {
        let index = &self.cache.index;
        index.hold(index.seats().own(), pages(0, 1), (0, ACCESS), |_| true, drop).unwrap()
    }

    /// The steps of the engine's `canonical`.
    fn canonical(&self, hold: Hold) -> Hold {
        let old = match Canonical::of(hold) {
            Canonical::Done(canonical) => return canonical,
            Canonical::Unsure(old) => {
                self.scanner.lock().unwrap().confirm_canonical(self.entry);
                old
            }
            Canonical::Refused { hold, .. } => {
                _ = hold.duplicate();
                hold
            }
        };
        assert!(!self.release(old));
        Hold::counted(self.entry)
    }

    /// Reads the key, lets go, and returns whether that has queued the entry again.
    fn release(&self, hold: Hold) -> bool {
        assert_eq!(self.entry.key().0.get(), 0);
        let finish = |(entry, next)| self.scanner.lock().unwrap().finish_release(entry, next);
        hold.release().and_then(finish) == Some(AfterRelease::Enqueue)
    }

    fn evict(&self) -> bool {
        self.scanner.lock().unwrap().claim_live(self.entry)
    }
}

#[test]
fn no_hold_is_lost_or_doubled_when_counts_are_gathered_beside_a_hit() {
    let model = || {
        let scene = Scene::new();
        let sent = scene.canonical(scene.hit());
        assert!(!scene.entry.state().has_holders());
        let kept = scene.hit();
        let other = spawn(move || scene.release(sent));
        let kept = scene.canonical(kept);
        other.join().unwrap();
        assert!(!scene.evict());
        scene.release(kept);
        assert!(scene.evict());
    };
    check(model, &["counter's barrier", "look at the counts", "gatherer's barrier"]);
}

#[test]
fn no_hold_is_lost_or_doubled_when_counts_are_gathered_beside_a_release() {
    let model = || {
        let scene = Scene::new();
        let [sent, own, last] = [(); 3].map(|()| scene.canonical(scene.hit()));
        let other = spawn(move || scene.release(sent));
        scene.release(own);
        other.join().unwrap();
        assert!(!scene.evict());
        scene.release(last);
        assert!(scene.evict());
    };
    check(model, &["counter's barrier", "look at the counts", "gatherer's barrier"]);
}

#[test]
fn a_hold_that_moves_to_its_threads_count_keeps_its_entry_from_the_reclaimer() {
    let model = || {
        let scene = Scene::new();
        let (hold, entry) = (scene.hit(), scene.entry);
        let reclaim = move || {
            let (mut scanner, mut is_claimed) = (scene.scanner.lock().unwrap(), false);
            scanner.sample(entry);
            scanner.park(&mut [Some(entry)], |_| is_claimed = true);
            is_claimed.then(|| entry.key().0.set(u64::MAX)).is_some()
        };
        scene.cache.event(pages(0, 1));
        let reclaimer = spawn(reclaim);
        let is_queued = scene.release(scene.canonical(hold));
        assert_ne!(reclaimer.join().unwrap(), is_queued);
    };
    check(model, &["counter's barrier", "reclaimer's barrier"]);
}
