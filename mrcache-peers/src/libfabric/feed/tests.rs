//! These play libfabric's part. One that never calls `release` plays a version before 2.1.

use super::*;
use monitor_core::{Cause, Event, notify};
use mrcache::Config;
use std::cell::RefCell;
use testkit::{Pages, isolated, page_size};

fn feed_of(cache_size: usize) -> Feed {
    Feed::new(Config::default().start_watcher().unwrap(), cache_size).unwrap()
}

fn part(pages: &Pages, first: usize, count: usize) -> AddrRange {
    AddrRange::saturating(pages.page(first), count * page_size())
}

fn change(range: AddrRange) {
    notify(Event::new(range, Cause::Unmapped));
}

/// The first addresses of what libfabric is told of.
fn told(feed: &Feed) -> Vec<usize> {
    let told = RefCell::new(Vec::new());
    feed.deliver(|range| told.borrow_mut().push(range.start()));
    told.take()
}

#[test]
fn only_a_change_to_a_kept_range_wakes_the_thread_and_is_passed_on() {
    isolated(|| {
        let (feed, pages) = (feed_of(8), Pages::new(3));
        notify(Event::ANYTHING);
        assert!(feed.watch(part(&pages, 0, 2)));
        told(&feed);
        change(part(&pages, 2, 1));
        assert!(!feed.changes.take());
        assert!(feed.is_fresh(part(&pages, 0, 2)));
        change(part(&pages, 1, 2));
        feed.wait_for_change();
        assert_eq!(told(&feed), [pages.page(1)]);
        assert!(!feed.is_fresh(part(&pages, 0, 2)));
    });
}

#[test]
fn late_news_costs_no_newer_registration() {
    isolated(|| {
        let (feed, pages) = (feed_of(8), Pages::new(2));
        let (small, large) = (part(&pages, 1, 1), part(&pages, 0, 2));
        assert!(feed.watch(small));
        change(small);
        assert!(!feed.is_fresh(small) && feed.watch(small));
        assert_eq!(told(&feed), []);
        // libfabric drops the smaller range without asking.
        change(small);
        assert!(feed.watch(large));
        assert_eq!(told(&feed), []);
        assert!(feed.is_fresh(large));
        change(large);
        assert_eq!(told(&feed).len(), 2);
    });
}

#[test]
fn one_domains_new_registration_does_not_vouch_for_anothers_old_one() {
    isolated(|| {
        for says_what_it_drops in [false, true] {
            let (feed, pages) = (feed_of(8), Pages::new(1));
            let range = part(&pages, 0, 1);
            let dropped = || _ = says_what_it_drops.then(|| feed.release(range));
            assert!(feed.watch(range) && feed.watch(range));
            change(range);
            assert!(!feed.is_fresh(range));
            dropped();
            assert!(!feed.watch(range));
            dropped();
            assert!(!feed.watch(range));
            dropped();
            assert_eq!(told(&feed), [range.start()]);
            assert!(feed.watch(range) && feed.is_fresh(range));
        }
    });
}

#[test]
fn entries_that_libfabric_has_dropped_in_silence_do_not_pile_up() {
    isolated(|| {
        let (feed, pages) = (feed_of(2), Pages::new(2));
        let busy = part(&pages, 1, 1);
        assert!(feed.watch(busy));
        for offset in 0..200 {
            assert!(feed.is_fresh(busy));
            assert!(feed.watch(AddrRange::saturating(pages.addr + offset, 1)));
            told(&feed);
            assert!(mrcache_process::lock(&feed.kept).entries.len() <= 16);
        }
    });
}

#[test]
#[expect(unsafe_code, reason = "it maps memory")]
fn an_entry_on_a_file_is_not_fresh_once_the_file_was_truncated() {
    use std::os::fd::{AsRawFd, FromRawFd};
    isolated(|| {
        let (feed, pages) = (feed_of(8), Pages::new(1));
        let range = part(&pages, 0, 1);
        // SAFETY: the descriptor is new, and the pages are the test's own.
        let file = unsafe {
            let file = std::fs::File::from_raw_fd(libc::memfd_create(c"feed".as_ptr(), 0));
            file.set_len(range.len() as u64).unwrap();
            let (at, flags) = (range.start() as *mut _, libc::MAP_SHARED | libc::MAP_FIXED);
            let mapped = libc::mmap(at, range.len(), libc::PROT_READ, flags, file.as_raw_fd(), 0);
            assert_eq!(mapped, at);
            file
        };
        assert!(feed.watch(range));
        assert!(feed.is_fresh(range));
        file.set_len(0).and_then(|()| file.set_len(range.len() as u64)).unwrap();
        assert!(!feed.is_fresh(range));
    });
}

#[test]
fn a_forked_child_keeps_nothing() {
    isolated(|| {
        let (feed, pages) = (feed_of(8), Pages::new(1));
        let answers = || (feed.watch(part(&pages, 0, 1)), feed.is_fresh(part(&pages, 0, 1)));
        assert_eq!(answers(), (true, true));
        testkit::in_fork(|| assert_eq!(answers(), (false, false)));
    });
}
