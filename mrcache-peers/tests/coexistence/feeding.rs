//! The feeds, under strain and misuse. The table has what they gain.

use crate::caches::{Looks, config, ours};
use crate::plugin::{Peer, is_guest, with};
use crate::table::stays_fresh_across;
use crate::ways;
use mrcache::monitor::{Event, notify, wait_for_delivery};
use mrcache_peers::{PatcherKind, feed_libfabric, feed_ucx, patchers};
use std::thread;
use testkit::isolated_with;

const NO_HOOKS: (&str, &str) = ("UCX_MEM_MMAP_HOOK_MODE", "none");

/// Enough entries for the peer to allocate under its locks, while other threads unmap.
fn churn(cache: &dyn Looks, rounds: usize) {
    thread::scope(|scope| {
        for prepare in [ways::unmap, ways::discard, ways::unmap] {
            scope.spawn(move || {
                for _ in 0..rounds {
                    let case = prepare();
                    assert!(cache.is_fresh(case.addr));
                    (case.change)();
                    assert!(cache.is_fresh(case.addr));
                    drop(std::hint::black_box(Vec::<u8>::with_capacity(128 << 20)));
                }
            });
        }
    });
}

/// With no call that a hook could hear, only the feed can make the peer register again.
fn hears_of_missed_events(cache: &dyn Looks) {
    let case = ways::discard_from_generated_code();
    cache.prime(case.addr);
    (case.change)();
    assert!(!cache.is_fresh(case.addr));
    notify(Event::ANYTHING);
    wait_for_delivery().unwrap();
    assert!(cache.is_fresh(case.addr));
}

fn ucx_bears_strain(peer: Peer) {
    with(&[peer], &[NO_HOOKS], || {
        feed_ucx().unwrap();
        let ucx = peer.open();
        assert_eq!(patchers().unwrap(), []);
        churn(&ucx, 150);
        hears_of_missed_events(&ucx);
    });
}

#[test]
fn ucx_1_13_bears_strain() {
    ucx_bears_strain(Peer::OldUcx);
}

#[test]
fn ucx_1_22_bears_strain() {
    ucx_bears_strain(Peer::NewUcx);
}

#[test]
fn feeding_ucx_and_listening_to_it_make_no_loop() {
    with(&[Peer::NewUcx], &[], || {
        feed_ucx().unwrap();
        feed_ucx().unwrap();
        let (ucx, cache) = (Peer::NewUcx.open(), ours("ucx+uffd"));
        thread::scope(|scope| {
            scope.spawn(|| churn(&cache, 20));
            churn(&ucx, 20);
        });
    });
}

#[test]
fn a_fed_ucx_survives_a_patcher_that_turns_its_hooks_off() {
    with(&[Peer::OldUcx, Peer::OpenMpi], &[], || {
        feed_ucx().unwrap();
        let ucx = Peer::OldUcx.open();
        let mpi = stays_fresh_across(&ucx, || Peer::OpenMpi.open());
        stays_fresh_across(&ucx, || ());
        stays_fresh_across(&ucx, || mpi.close());
    });
}

#[test]
fn ucx_is_not_fed_without_hooks() {
    with(&[Peer::NewUcx], &[NO_HOOKS], || {
        testkit::deny(libc::SYS_mremap, libc::EPERM);
        assert!(feed_ucx().unwrap_err().to_string().contains("only be fed by `memhooks`"));
    });
}

#[test]
fn libfabric_is_not_fed_against_its_setting() {
    isolated_with(
        |command| _ = command.env("FI_MR_CACHE_MONITOR", "memhooks"),
        || {
            let refusal = feed_libfabric(&config("auto")).unwrap_err();
            assert!(refusal.to_string().contains("FI_MR_CACHE_MONITOR"));
        },
    );
}

/// This also builds the plug-in for the guest.
#[test]
fn libfabric_takes_a_monitor_before_it_is_initialised() {
    with(&[Peer::Libfabric], &[], || {
        assert!(feed_libfabric(&config("none")).unwrap_err().to_string().contains("no monitor"));
        feed_libfabric(&config("auto")).unwrap();
        feed_libfabric(&config("auto")).unwrap();
        (ways::unmap().change)();
        wait_for_delivery().unwrap();
    });
}

#[test]
fn libfabric_is_fed_by_threads_that_race() {
    with(&[Peer::Libfabric], &[], || {
        let (config, start) = (config("auto"), std::sync::Barrier::new(8));
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (start.wait(), feed_libfabric(&config).unwrap()));
            }
        });
    });
}

#[test]
#[ignore = "needs the guest"]
fn libfabric_bears_strain() {
    if is_guest() {
        with(&[Peer::Libfabric], &[], || {
            feed_libfabric(&config("auto")).unwrap();
            let libfabric = Peer::Libfabric.open();
            assert_eq!(patchers().unwrap(), []);
            churn(&libfabric, 40);
            hears_of_missed_events(&libfabric);
            libfabric.close();
        });
    }
}

#[test]
#[ignore = "needs the guest"]
fn libfabric_is_named_and_cannot_be_fed_once_it_has_patched() {
    if is_guest() {
        with(&[Peer::Libfabric], &[], || {
            let libfabric = Peer::Libfabric.open();
            let kinds: Vec<_> = patchers().unwrap().iter().map(|patcher| patcher.kind()).collect();
            assert_eq!(kinds, [PatcherKind::Libfabric]);
            assert!(
                feed_libfabric(&config("auto")).unwrap_err().to_string().contains("open domain")
            );
            libfabric.close();
            assert_eq!(patchers().unwrap(), []);
        });
    }
}
