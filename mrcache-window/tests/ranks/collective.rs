//! Making and freeing windows, whatever fails where.

use crate::heap::REFUSED_SIZE;
use crate::rank::{RIGHTS, Rank, refusal};
use mrcache::RegistrarError;
use mrcache_window::{Error, ErrorKind, Remote, agree};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use testkit::{Pages, eventually};

/// The last rank's registration fails after all the others' have succeeded, and then before any
/// of theirs has begun.
pub fn one_rank_fails(rank: &Rank) {
    let (last, registrations) = (rank.size - 1, rank.watch(&rank.probe().count));
    for fails_first in [false, true] {
        let flag = Arc::new(AtomicU64::new(0));
        let (has_failed, registered) = (rank.watch(&flag), registrations.clone());
        let (raised, trap) = (Arc::clone(&flag), &rank.probe().before_register);
        if rank.me == last {
            trap.set(move || {
                let all = || fails_first || (0..last).all(|peer| registered(peer) == 1);
                eventually("the others register", all);
                raised.store(1, SeqCst);
                Err(RegistrarError::new(libc::EIO, "the NIC said no"))
            });
        } else if fails_first {
            trap.set(move || {
                eventually("the last rank fails", || has_failed(last) == 1);
                Ok(())
            });
        }
        let result = rank.windows.allocate(&rank.group, 1 << 16, RIGHTS);
        assert!((0..rank.size).all(|peer| registrations(peer) == 0), "a rank kept its pin");
        let error = refusal(result, ErrorKind::RegistrarFailed, "the NIC said no");
        assert_eq!((error.rank(), error.errno()), (Some(last), Some(libc::EIO)));
        recovers(rank, &error);
    }
}

fn recovers(rank: &Rank, error: &Error) {
    rank.assert_agreed(error);
    rank.assert_nothing_pinned();
    rank.windows.allocate(&rank.group, 4096, RIGHTS).unwrap().free(&rank.group).unwrap();
    rank.assert_nothing_pinned();
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Create,
    Allocate,
    Dynamic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Arguments,
    Descriptors,
    Register,
    RegisterPanics,
    KeyPanics,
    /// And the ranks that succeeded then fail to roll back.
    RegisterThenRollBack,
    Deregister,
    DeregisterPanics,
}

pub fn a_failure_at_any_step_on_any_ranks_is_the_same_error_everywhere(rank: &Rank) {
    use Fault::*;
    let faults = [
        (Arguments, ErrorKind::BadArgument, ""),
        (Descriptors, ErrorKind::System, "out of memory"),
        (Register, ErrorKind::RegistrarFailed, "injected"),
        (RegisterPanics, ErrorKind::Panicked, "panicked"),
        (KeyPanics, ErrorKind::Panicked, "injected"),
        (RegisterThenRollBack, ErrorKind::RegistrarFailed, "injected"),
        (Deregister, ErrorKind::RegistrarFailed, "injected"),
        (DeregisterPanics, ErrorKind::Panicked, "panicked"),
    ];
    for call in [Call::Create, Call::Allocate, Call::Dynamic] {
        for (fault, kind, words) in faults {
            let cannot_map = (call, fault) == (Call::Allocate, Arguments);
            let kind = if cannot_map { ErrorKind::System } else { kind };
            // Each rank alone, and each pair.
            for (low, high) in (0..rank.size).flat_map(|a| (a..rank.size).map(move |b| (a, b))) {
                let result = attempt(rank, call, fault, rank.me == low || rank.me == high);
                let error = refusal(result, kind, words);
                assert_eq!(error.rank(), Some(low), "{call:?} {fault:?}");
                recovers(rank, &error);
            }
        }
    }
}

fn attempt(rank: &Rank, call: Call, fault: Fault, is_here: bool) -> Result<(), Error> {
    let (probe, group, pages) = (rank.probe(), &rank.group, Pages::new(1));
    let (mut len, mut windows) = (pages.len, rank.windows.clone());
    match fault {
        Fault::RegisterThenRollBack if !is_here => probe.after_deregister.set_panic(),
        _ if !is_here => {}
        Fault::Arguments => (len, windows) = (usize::MAX, windows.with_capacity(0)),
        Fault::Descriptors => REFUSED_SIZE.set(32 * rank.size),
        Fault::Register | Fault::RegisterThenRollBack => probe.before_register.set_error(),
        Fault::RegisterPanics => probe.before_register.set_panic(),
        Fault::KeyPanics => probe.in_key_function.set_panic(),
        Fault::Deregister => probe.after_deregister.set_error(),
        Fault::DeregisterPanics => probe.after_deregister.set_panic(),
    }
    match call {
        Call::Create => windows.create(group, pages.addr, len, RIGHTS)?.free(group),
        Call::Allocate => windows.allocate(group, len, RIGHTS)?.free(group),
        Call::Dynamic => windows.create_dynamic(group, Arc::clone(&rank.reader))?.free(group),
    }
}

/// Rank 1 becomes an ordinary user with 1 MiB to lock, and the kernel refuses its fourth window.
#[cfg(feature = "mpi")]
pub fn one_rank_meets_a_real_lock_limit(rank: &Rank) {
    use crate::{probe::Probe, rank::pinned_kib};
    let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
    // SAFETY: plain calls on this process's own limits and credentials.
    let was_root = unsafe {
        // io_uring charges pins to the user, so only a user of its own makes the count exact.
        let user = 40_000 + std::process::id() % 20_000;
        rank.me == 1
            && libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) == 0
            && libc::setresuid(user, user, 0) == 0
    };
    let has_own_user = rank.share(was_root.into())[1] == 1;
    let (windows, mut held) = (Probe::windows(true), Vec::new());
    let allocate = |kib: usize| windows.allocate(&rank.group, kib << 10, RIGHTS);
    let each = if has_own_user { 256 } else { 64 };
    let error = loop {
        match allocate(each) {
            Ok(window) => held.push(window),
            Err(error) => {
                break refusal(Err::<(), _>(error), ErrorKind::LockLimit, "1048576 bytes");
            }
        }
        assert!(held.len() <= 16, "the limit did not bind");
    };
    assert_eq!(error.rank(), Some(1));
    assert!(held.len() >= 3 || !has_own_user);
    rank.assert_agreed(&error);
    eventually("only the held windows are pinned", || pinned_kib() == (held.len() * each) as u64);
    held.into_iter().for_each(|window| window.free(&rank.group).unwrap());
    rank.assert_nothing_pinned();
    allocate(each).unwrap().free(&rank.group).unwrap();
    // SAFETY: as above. MPI must be root again to remove its files.
    assert!(!was_root || unsafe { libc::setresuid(0, 0, 0) } == 0);
}

pub fn fixed_windows_have_any_size_on_each_rank(rank: &Rank) {
    let (pages, len_of) = (Pages::new(1), |rank: usize| rank * 1000);
    let theirs = rank.windows.create(&rank.group, pages.addr + 24, len_of(rank.me), RIGHTS);
    let ours = rank.windows.allocate(&rank.group, len_of(rank.me), RIGHTS);
    for window in [theirs.unwrap(), ours.unwrap()] {
        assert_eq!(window.local().len(), len_of(rank.me));
        let keys = rank.share(window.handle().map_or(0, |handle| handle.key().0));
        for (peer, key) in keys.into_iter().enumerate() {
            let len = window.len_of(peer).unwrap();
            assert_eq!(len, len_of(peer) as u64);
            assert_eq!(window.resolve(peer, 0, len).unwrap().key(), key);
            for (offset, count) in [(0, len + 1), (len, 1), (u64::MAX, 2)] {
                refusal(window.resolve(peer, offset, count), ErrorKind::OutOfRange, "outside");
            }
            if len > 0 {
                rank.put(
                    peer,
                    window.resolve(peer, 8 * rank.me as u64, 8).unwrap(),
                    7 + rank.me as u64,
                );
            }
        }
        refusal(window.resolve(rank.size, 0, 0), ErrorKind::BadArgument, "no rank");
        rank.barrier();
        if let Some(handle) = window.handle() {
            assert_eq!(rank.probe().range_of(handle.key().0), Some(window.local()));
            for peer in 0..rank.size as u64 {
                let place = Remote::new(window.local().start() as u64 + 8 * peer, 0);
                assert_eq!(rank.get(rank.me, place), 7 + peer);
            }
        }
        window.free(&rank.group).unwrap();
    }
    let by_offset = rank.windows.clone().with_offset_addressing();
    let window = by_offset.create(&rank.group, pages.addr + 24, 100, RIGHTS).unwrap();
    assert_eq!(window.resolve(rank.next, 40, 8).unwrap().addr(), 40);

    let (dynamic, calls) = (rank.dynamic(), rank.group.calls.get());
    drop((window, dynamic));
    assert_eq!(rank.group.calls.get(), calls, "dropping communicated");
    rank.assert_nothing_pinned();
}

pub fn ranks_that_make_different_calls_are_told_so(rank: &Rank) {
    let (group, windows) = (&rank.group, &rank.windows);
    let result = match rank.me {
        1 => windows.create_dynamic(group, Arc::clone(&rank.reader)).map(drop),
        _ => windows.allocate(group, 4096, RIGHTS).map(drop),
    };
    let words = "rank 0: it makes a fixed window, while rank 1 makes a dynamic window";
    recovers(rank, &refusal(result, ErrorKind::Mismatch, words));

    let mut two = Vec::from([(); 2].map(|()| windows.allocate(group, 4096, RIGHTS).unwrap()));
    let result = two.remove(rank.me % 2).free(group);
    drop(two);
    recovers(rank, &refusal(result, ErrorKind::Mismatch, "different windows"));

    // A long text is cut between characters, on the rank that wrote it too.
    let long = Error::new(ErrorKind::Other, "€".repeat(400));
    let error = agree(group, if rank.me == 1 { Err(long) } else { Ok(()) }).unwrap_err();
    assert_eq!(error.to_string(), format!("rank 1: {}", "€".repeat(162)));
    recovers(rank, &error);
}

#[test]
fn a_group_that_fails_leaves_nothing_pinned() {
    testkit::isolated(|| {
        let windows = crate::probe::Probe::windows(false);
        let deserted = mrcache_window::ThreadGroup::ranks(2).unwrap().remove(0);
        refusal(windows.allocate(&deserted, 4096, RIGHTS), ErrorKind::Group, "has left");
        let probe = windows.cache().registrar();
        assert_eq!((probe.next_key.load(SeqCst), probe.count.load(SeqCst)), (1, 0));
    });
}
