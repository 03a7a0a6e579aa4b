//! Events against tables that change, misses and merges.

use crate::cache::{Cache, leak, pages};
use crate::index::Writer;
use crate::sync::AtomicU64;
use crate::{AddrRange, check};
use loom::thread::spawn;
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn an_event_reaches_an_entry_whose_neighbours_come_and_go() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        // The neighbour's link leads to the target, and is then reused on another page.
        let [target, neighbour, _] = [0, 0, 2].map(|page| cache.add(&mut writer, pages(page, 2)));
        let event = spawn(|| cache.event(pages(0, 1)));
        writer.remove(cache.index.table(), neighbour);
        writer.recycle(&cache.readers);
        writer.insert(cache.index.table(), cache.pending(pages(2, 2))).unwrap();
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["grace before reuse", "writer's fence"]);
}

#[test]
fn an_event_reaches_an_entry_while_leaves_and_their_ways_are_reused() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let [alone, other, neighbour, target] =
            [0, 1, 2, 2].map(|page| cache.add(&mut writer, pages(page, 1)));
        let event = spawn(|| cache.event(pages(1, 2)));
        [alone, other, neighbour].iter().for_each(|old| writer.remove(cache.index.table(), old));
        for page in [3, 4, 5] {
            writer.insert(cache.index.table(), cache.pending(pages(page, 1))).unwrap();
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
        writer.insert(cache.index.table(), cache.pending(pages(1, 1))).unwrap();
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["leaf's first entry"]);
}

#[test]
fn an_event_reaches_an_entry_that_moves_into_a_branch() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let target = cache.add(&mut writer, pages(0, 4));
        let event = spawn(|| cache.event(pages(0, 1)));
        writer.insert(cache.index.table(), cache.pending(pages(1, 1))).unwrap();
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["branch's first entry"]);
}

#[test]
fn an_event_reaches_a_tag_in_a_fan_while_other_tags_come_and_go() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let [first, second, target, other] =
            [1, 2, 3, 4].map(|tag| cache.add_with(&mut writer, pages(0, 2), tag));
        [first, second].iter().for_each(|old| writer.remove(cache.index.table(), old));
        let event = spawn(|| cache.event(pages(0, 1)));
        writer.remove(cache.index.table(), other);
        writer.insert(cache.index.table(), cache.pending_with(pages(0, 2), 5)).unwrap();
        event.join().unwrap();
        assert!(target.state().is_retired());
    };
    check(model, &["fan's emptiness"]);
}

#[test]
fn a_miss_never_keeps_the_pages_from_before_an_event() {
    let model = || {
        let (cache, frame) = (leak::<Cache>(), leak::<AtomicU64>());
        let entry = cache.pending(pages(0, 1));
        let event = spawn(|| {
            frame.store(1, Relaxed);
            cache.event(pages(0, 1));
        });
        cache.index.publish(&mut Writer::default(), entry, [None; 2]).unwrap();
        let pinned = frame.load(Relaxed);
        entry.life().go_live();
        event.join().unwrap();
        assert!(pinned == 1 || !entry.state().is_live());
    };
    check(model, &["miss's fence", "miss's recheck", "reader's fence"]);
}

#[test]
fn a_merge_never_keeps_pages_that_an_event_has_announced() {
    let model = || {
        let (cache, mut writer) = (leak::<Cache>(), Writer::default());
        let (old, merged) = (cache.add(&mut writer, pages(0, 2)), cache.pending(pages(0, 4)));
        let event = spawn(|| cache.event(pages(0, 1)));
        if cache.index.publish(&mut writer, merged, [Some(old), None]).unwrap()
            && merged.life().go_live()
        {
            old.retire(AddrRange::ALL);
            writer.remove(cache.index.table(), old);
        }
        event.join().unwrap();
        assert!(!merged.state().is_live());
    };
    check(
        model,
        &["merge's recheck", "peek's recheck", "second walk", "miss's fence", "walker's fence"],
    );
}
