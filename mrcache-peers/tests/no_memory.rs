//! Each allocation fails in turn.

#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]

use mrcache::Config;
use mrcache::monitor::Refusal;
use mrcache_peers::{feed_libfabric, feed_ucx, patchers};
use std::ffi::CStr;
use testkit::{FailingHeap, isolated, isolated_with, with_each_allocation_failing};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

/// Loads a peer, or says why the test is skipped.
fn load(soname: &CStr) -> bool {
    // SAFETY: the peers' constructors are fit to run here.
    let is_loaded = !unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY) }.is_null();
    if !is_loaded {
        testkit::skip(&format!("{soname:?} is not installed"));
    }
    is_loaded
}

#[test]
fn the_list_of_patchers_is_whole_or_an_error() {
    isolated(|| {
        if load(c"libucs.so.0") {
            let all = patchers().unwrap();
            assert_eq!(all.len(), 1);
            let count = with_each_allocation_failing(patchers, |found| match found {
                Ok(found) => assert_eq!(found, all),
                Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ENOMEM)),
            });
            assert!(count > 4, "{count}");
        }
    });
}

/// A library that libfabric brings in would answer a crash with a file in the current folder.
fn without_hooks_or_handlers(command: &mut std::process::Command) {
    command.envs([("UCX_MEM_MMAP_HOOK_MODE", "none"), ("IPATH_NO_BACKTRACE", "1")]);
}

fn is_fed_or_can_be(feed: impl Fn() -> Result<(), Refusal>) -> usize {
    with_each_allocation_failing(&feed, |outcome| {
        if let Err(why) = outcome.map_err(|why| why.to_string()) {
            assert!(why.contains("memory") || why.contains("heap"), "{why}");
        }
        feed().unwrap();
    })
}

#[test]
fn ucx_is_fed_or_can_be_later() {
    isolated_with(without_hooks_or_handlers, || {
        assert!(!load(c"libucs.so.0") || is_fed_or_can_be(feed_ucx) >= 2)
    });
}

#[test]
fn libfabric_is_fed_or_can_be_later() {
    isolated_with(without_hooks_or_handlers, || {
        let feed = || feed_libfabric(&Config::default());
        assert!(!load(c"libfabric.so.1") || is_fed_or_can_be(feed) > 6);
    });
}

#[test]
fn a_refusal_needs_no_memory() {
    isolated_with(without_hooks_or_handlers, || {
        if load(c"libfabric.so.1") {
            for options in ["monitors=none", "monitors=ucx"] {
                let config = Config::default().with_options(options).unwrap();
                let refused = |outcome: Result<_, _>| assert!(outcome.is_err());
                assert!(with_each_allocation_failing(|| feed_libfabric(&config), refused) > 0);
            }
        }
    });
}
