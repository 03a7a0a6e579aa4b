//! What a forked child may do: drop the windows that it inherits.

use crate::rank::{RIGHTS, Rank, refusal};
use mrcache_window::{Error, ErrorKind, Remote, RemoteRead, ThreadGroup};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use testkit::{Pages, in_fork, isolated, page_size};

/// Under `ibv_fork_init`, libibverbs keeps registered pages out of a child, which then hands their
/// addresses out again.
#[test]
fn a_child_that_drops_a_window_keeps_what_it_has_mapped_in_its_place() {
    isolated(|| {
        let (group, len) = (ThreadGroup::ranks(1).unwrap().remove(0), page_size());
        let window = Rank::new(&group, false).windows.allocate(&group, len, RIGHTS).unwrap();
        let addr = window.local().start() as *mut libc::c_void;
        // SAFETY: the page is the window's, and the advice changes nothing in this process.
        assert_eq!(unsafe { libc::madvise(addr, len, libc::MADV_DONTFORK) }, 0);
        in_fork(|| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            // SAFETY: it replaces nothing.
            assert_eq!(unsafe { libc::mmap(addr, len, libc::PROT_READ, flags, -1, 0) }, addr);
            drop(window);
            // SAFETY: it only fails if the page is not mapped.
            assert_eq!(unsafe { libc::msync(addr, len, libc::MS_ASYNC) }, 0);
        });
    });
}

#[test]
fn a_child_is_refused_every_call_and_leaves_the_parents_things_alone() {
    static IS_DESTROYED: AtomicBool = AtomicBool::new(false);
    struct QueuePairs;
    impl RemoteRead for QueuePairs {
        fn read(&self, _: usize, _: Remote, _: &mut [u8]) -> Result<(), Error> {
            unreachable!("there is one rank")
        }
    }
    impl Drop for QueuePairs {
        fn drop(&mut self) {
            IS_DESTROYED.store(true, SeqCst);
        }
    }
    isolated(|| {
        let (group, pages) = (ThreadGroup::ranks(1).unwrap().remove(0), Pages::new(1));
        let (rank, addr) = (Rank::new(&group, false), pages.addr);
        let fixed = rank.windows.allocate(&group, 8, RIGHTS).unwrap();
        let dynamic = rank.windows.create_dynamic(&group, QueuePairs).unwrap();
        dynamic.attach(addr, 8, RIGHTS).unwrap();
        let mut windows = Some((fixed, dynamic));
        in_fork(|| {
            let (fixed, dynamic) = windows.take().unwrap();
            assert!(fixed.handle().is_none() && fixed.local().is_empty());
            let results = [
                fixed.len_of(0).map(drop),
                fixed.resolve(0, 0, 8).map(drop),
                fixed.free(&rank.group),
                dynamic.attach(addr + 8, 8, RIGHTS),
                dynamic.detach(addr),
                dynamic.resolve(0, addr as u64, 8).map(drop),
                dynamic.free(&rank.group),
            ];
            results.into_iter().for_each(|result| _ = refusal(result, ErrorKind::Forked, "forked"));
            assert_eq!((rank.group.calls.get(), rank.probe().count.load(SeqCst)), (0, 3));
            assert!(!IS_DESTROYED.load(SeqCst));
        });
        let (fixed, dynamic) = windows.unwrap();
        dynamic.resolve(0, addr as u64, 8).unwrap();
        fixed.free(&group).and(dynamic.free(&group)).unwrap();
        assert!(IS_DESTROYED.load(SeqCst));
    });
}
