//! What a rank spends as the group grows.

use crate::heap::NET_BYTES;
use crate::probe::Probe;
use crate::rank::{RIGHTS, Tally};
use mrcache_window::{Group, ProcessRead, ThreadGroup, Windows};
use std::thread;

/// Rank 0's collective calls, and its heap after each stage.
#[derive(Debug, Default)]
struct Cost {
    calls: u64,
    created: isize,
    per_addressed_rank: Vec<isize>,
}

fn spend(group: &dyn Group, windows: &Windows<Probe>, region: usize) -> Cost {
    let (group, mut cost) = (Tally::new(group), Cost::default());
    let reader = ProcessRead::connect(&group).unwrap();
    let len = if group.rank() == group.size() - 1 { usize::MAX } else { 8 };
    assert_eq!(windows.allocate(&group, len, RIGHTS).unwrap_err().rank(), Some(group.size() - 1));

    let start = NET_BYTES.get();
    let fixed = windows.allocate(&group, 8, RIGHTS).unwrap();
    let dynamic = windows.create_dynamic(&group, reader).unwrap();
    cost.created = NET_BYTES.get() - start;
    dynamic.attach(region, 8, RIGHTS).unwrap();
    group.reduce_min(&mut [0]).unwrap();
    for peer in (1..group.size().min(101)).filter(|_| group.rank() == 0) {
        let start = NET_BYTES.get();
        for _ in 0..3 {
            fixed.resolve(peer, 0, 8).unwrap();
            dynamic.resolve(peer, region as u64, 8).unwrap();
        }
        cost.per_addressed_rank.push(NET_BYTES.get() - start);
    }
    fixed.free(&group).unwrap();
    dynamic.free(&group).unwrap();
    Cost { calls: group.calls.get(), ..cost }
}

fn cost_of_rank_0(size: usize) -> Cost {
    let (own, shared, pages) =
        (Probe::windows(false), Probe::windows(false), testkit::Pages::new(1));
    let mut groups = ThreadGroup::ranks(size).unwrap();
    let (first, shared, region) = (groups.remove(0), &shared, pages.addr);
    thread::scope(move |scope| {
        for group in groups {
            let thread = thread::Builder::new().stack_size(256 << 10);
            thread.spawn_scoped(scope, move || spend(&group, shared, region)).unwrap();
        }
        spend(&{ first }, &own, region)
    })
}

#[test]
fn with_1024_ranks_the_calls_are_as_few_and_memory_follows_the_ranks_addressed() {
    testkit::isolated(|| {
        // The first run also pays for what a process sets up once.
        let [_, two, many] = [2, 2, 1024].map(cost_of_rank_0);
        assert_eq!((two.calls, many.calls), (13, 13));
        assert_eq!(many.created - two.created, 2 * 32 * 1022, "one descriptor a rank a window");
        assert_eq!(many.per_addressed_rank[0], two.per_addressed_rank[0]);
        let total: isize = many.per_addressed_rank.iter().sum();
        assert!((100 * 32..100 * 256).contains(&total), "{total} bytes for 100 ranks");
    });
}
