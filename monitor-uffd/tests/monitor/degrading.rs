//! What `auto` does where a seccomp filter denies patching, userfaultfd, or both.

use crate::memory::{anonymous, discard, map_over};
use crate::pins::{assert_cached, assert_fresh, open, with_pins};
use mrcache::{Cache, Config, ErrorKind, UncachedReason};
use uring_reg::Uring;

/// As systemd's `MemoryDenyWriteExecute` does.
fn deny_patching() {
    testkit::deny_with_bits(libc::SYS_mprotect, 2, libc::PROT_EXEC as u32, libc::EPERM);
}

/// As Docker's default profile does.
fn deny_userfaultfd() {
    testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
}

fn auto_runs(expected: &[&str], denied: &[&str], deny: fn()) {
    let body = || {
        deny();
        let (cache, range) = (open(Uring::new().unwrap(), ""), anonymous(2));
        assert_eq!(Vec::from_iter(cache.monitors()), expected);
        let check = if expected.is_empty() { assert_fresh } else { assert_cached };
        check(&cache, range);
        discard(range);
        check(&cache, range);
        map_over(range);
        check(&cache, range);
        let uncached = cache.counters().uncached(UncachedReason::NoMonitor);
        assert_eq!(uncached, if expected.is_empty() { 3 } else { 0 });

        let named = denied.iter().map(|name| format!("monitors={name}"));
        for options in named.chain(["strict=on".into()]) {
            let config = Config::default().with_options(&options).unwrap();
            let error = Cache::new(Uring::new().unwrap(), config).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::MonitorUnavailable);
            assert!(error.to_string().contains("Operation not permitted"), "{error}");
        }
    };
    with_pins(|| testkit::in_fork(body));
}

#[test]
fn with_patching_denied_auto_takes_uffd() {
    auto_runs(&["uffd"], &["memhooks"], deny_patching);
}

#[test]
fn with_userfaultfd_denied_auto_keeps_the_hooks() {
    auto_runs(&["memhooks"], &["uffd"], deny_userfaultfd);
}

#[test]
fn with_both_denied_auto_serves_uncached() {
    auto_runs(&[], &["memhooks", "uffd"], || {
        deny_patching();
        deny_userfaultfd();
    });
}
