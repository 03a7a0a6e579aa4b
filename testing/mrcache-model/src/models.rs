//! The protocols, each with the property that it must keep.

use crate::chain::{Chain, Node};
use crate::index::entry::Entry;
use crate::index::hold::{Block, Hold};
use crate::index::table::Writer;
use crate::index::{Candidate, Index};
use crate::readers::Readers;
use crate::sync::{AtomicPtr, AtomicU64};
use crate::watch::Check;
use crate::{Access, AddrRange, check};
use loom::thread::spawn;
use std::sync::atomic::Ordering::Relaxed;

const ACCESS: Access = Access::LOCAL_READ;

fn leak<T: Default>() -> &'static T {
    Box::leak(Box::default())
}

fn pages(first: usize, count: usize) -> AddrRange {
    AddrRange::saturating(first << 12, count << 12)
}

fn placeholder(range: AddrRange) -> &'static Entry {
    let entry: &Entry = leak();
    entry.begin(range, ACCESS, Check::Nothing);
    entry
}

#[derive(Default)]
struct Cache {
    index: Index,
    readers: Readers,
}

impl Cache {
    /// A live entry that nobody holds.
    fn add(&self, writer: &mut Writer, range: AddrRange) -> &'static Entry {
        let entry = placeholder(range);
        assert!(self.index.publish(writer, entry, [None; 2]).unwrap() && entry.go_live(false));
        assert!(Hold::counted(entry).release().is_none());
        entry
    }

    fn block(&self) -> &'static Block {
        let block = leak();
        self.index.blocks.add(block);
        block
    }

    fn event(&self, range: AddrRange) {
        let _reading = self.readers.enter();
        if !self.index.is_clear(range) {
            self.index.invalidate(range);
        }
    }

    fn release(&self, hold: Hold) {
        if let Some((entry, _)) = hold.release() {
            self.index.enqueue(entry);
        }
    }

    /// Deregisters what it can, and returns how many.
    fn reclaim(&self) -> usize {
        let mut batch: Vec<_> =
            self.index.take_queued().map(|entry| Candidate { entry, claim: None }).collect();
        self.index.claim(&mut batch);
        let claimed = batch.iter().filter(|candidate| candidate.claim.is_some());
        claimed.map(|candidate| candidate.entry.details.key.set(u64::MAX)).count()
    }
}

#[test]
fn a_subscriber_is_not_running_once_it_is_off_the_list() {
    let model = || {
        let readers: &Readers = leak();
        let chain: &Chain<&Entry> = Box::leak(Box::new(Chain(AtomicPtr::default())));
        let [leaver, stayer]: [&Entry; 2] = [leak(), leak()];
        stayer.details.key.set(2);
        let nodes = [leaver, stayer].map(|it| Box::leak(Box::new(Node::new(it))).into());
        // SAFETY: this is the only writer, and the nodes are never freed.
        nodes.into_iter().for_each(|node| unsafe { chain.link(node) });
        let event = spawn(|| chain.items(&readers.enter()).map(|it| it.details.key.get()).sum());
        // SAFETY: as above.
        unsafe { chain.unlink(nodes[0]) };
        readers.wait();
        leaver.details.key.set(1);
        assert_eq!(event.join().ok(), Some(2_u64));
    };
    check(model, &["reader's fence", "writer's fence"]);
}

#[test]
fn an_event_reaches_an_entry_whose_neighbours_come_and_go() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        // The neighbour's link leads to the target, and is then reused on another page.
        let [target, neighbour, _] = [0, 0, 2].map(|page| cache.add(&mut writer, pages(page, 2)));
        let event = spawn(|| cache.event(pages(0, 1)));
        writer.remove(&cache.index.table, neighbour);
        writer.recycle(&cache.readers);
        writer.insert(&cache.index.table, placeholder(pages(2, 2))).unwrap();
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["grace before reuse", "reader's fence", "writer's fence"]);
}

#[test]
fn an_event_reaches_an_entry_while_leaves_and_their_ways_are_reused() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let [alone, other, neighbour, target] =
            [0, 1, 2, 2].map(|page| cache.add(&mut writer, pages(page, 1)));
        let event = spawn(|| cache.event(pages(1, 2)));
        [alone, other, neighbour].iter().for_each(|old| writer.remove(&cache.index.table, old));
        for page in [3, 4, 5] {
            writer.insert(&cache.index.table, placeholder(pages(page, 1))).unwrap();
        }
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["leaf's emptiness"]);
}

#[test]
fn an_event_reaches_an_entry_that_moves_into_a_leaf() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let target = cache.add(&mut writer, pages(0, 1));
        let event = spawn(|| cache.event(pages(0, 1)));
        writer.insert(&cache.index.table, placeholder(pages(1, 1))).unwrap();
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["leaf's first entry"]);
}

/// One thread runs `holder` on an entry while another retires and reclaims it. Its key must not
/// go while it is held, and it must be reclaimed exactly once.
fn against_the_reclaimer(holder: fn(&Cache, &'static Block) -> Option<Hold>) {
    let cache: &Cache = leak();
    let (block, _) = (cache.block(), cache.add(&mut Writer::default(), pages(0, 4)));
    let user = spawn(move || {
        if let Some(hold) = holder(cache, block) {
            assert_eq!(hold.entry().details.key.get(), 0);
            cache.release(hold);
        }
    });
    cache.event(pages(0, 1));
    let reclaimed = cache.reclaim();
    user.join().unwrap();
    assert_eq!(reclaimed + cache.reclaim(), 1);
}

fn hit(cache: &Cache, block: Option<&'static Block>) -> Option<Hold> {
    Some(cache.index.hold(block, pages(0, 1), ACCESS, |late| cache.release(late))?.0)
}

fn quick_hit(cache: &Cache, block: &'static Block) -> Option<Hold> {
    let give_up = |late: Option<Hold>| late.map(|hold| cache.release(hold));
    cache.index.hold_first(block, 0, 1, ACCESS).map_err(give_up).ok()
}

#[test]
fn a_quick_hit_keeps_its_entry_from_the_reclaimer() {
    let model = || against_the_reclaimer(quick_hit);
    check(
        model,
        &["holder's barrier", "releaser's barrier", "reclaimer's barrier", "quick recheck"],
    );
}

#[test]
fn without_membarrier_hits_and_releases_pass_fences() {
    crate::barrier::HAS_MEMBARRIER.set(false);
    let model = || {
        against_the_reclaimer(|cache, block| {
            quick_hit(cache, block).or_else(|| hit(cache, Some(block)))
        })
    };
    check(model, &["care", "releaser's fence"]);
    let model = || against_the_reclaimer(|cache, block| hit(cache, Some(block)));
    check(model, &["holder's fence"]);
}

#[test]
fn a_clone_takes_over_from_a_slot() {
    let model = || {
        against_the_reclaimer(|cache, block| {
            let hold = hit(cache, Some(block))?;
            let clone = hold.duplicate();
            cache.release(hold);
            Some(clone)
        })
    };
    check(model, &["recheck", "clone's count"]);
}

#[test]
fn a_miss_hands_its_hold_to_a_slot() {
    let model = || {
        let cache: &Cache = leak();
        let (block, entry) = (cache.block(), placeholder(pages(0, 1)));
        cache.index.publish(&mut Writer::default(), entry, [None; 2]).unwrap();
        let reclaimer = spawn(|| {
            cache.event(pages(0, 1));
            cache.reclaim()
        });
        let hold = Hold::go_live(entry, Some(block));
        assert_eq!(reclaimer.join().unwrap(), 0);
        assert_eq!(hold.map(|hold| cache.release(hold)).iter().count(), cache.reclaim());
    };
    check(model, &["miss's slot"]);
}

#[test]
fn a_counted_hit_needs_no_barrier() {
    check(
        || against_the_reclaimer(|cache, _| hit(cache, None)),
        &["reclaimer's look at the count"],
    );
}

#[test]
fn a_miss_never_keeps_the_pages_from_before_an_event() {
    let model = || {
        let (cache, frame) = (leak::<Cache>(), leak::<AtomicU64>());
        let entry = placeholder(pages(0, 1));
        let event = spawn(|| {
            frame.store(1, Relaxed);
            cache.event(pages(0, 1));
        });
        cache.index.publish(&mut Writer::default(), entry, [None; 2]).unwrap();
        let pinned = frame.load(Relaxed);
        entry.go_live(false);
        event.join().unwrap();
        assert!(pinned == 1 || !entry.state().is_live());
    };
    check(model, &["miss's fence", "miss's recheck", "reader's fence"]);
}

#[test]
fn a_merge_never_keeps_pages_that_an_event_has_announced() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let (old, merged) = (cache.add(&mut writer, pages(0, 2)), placeholder(pages(0, 4)));
        let event = spawn(|| cache.event(pages(0, 1)));
        if cache.index.publish(&mut writer, merged, [Some(old), None]).unwrap()
            && merged.go_live(false)
        {
            old.retire(AddrRange::ALL);
            writer.remove(&cache.index.table, old);
        }
        event.join().unwrap();
        assert!(!merged.state().is_live());
    };
    check(
        model,
        &["merge's recheck", "glance's recheck", "second walk", "miss's fence", "walker's fence"],
    );
}
