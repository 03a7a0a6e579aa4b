//! What a forked child may do: drop the windows that it inherits.

use crate::rank::{RIGHTS, Rank};
use mrcache_window::ThreadGroup;
use testkit::{in_fork, isolated, page_size};

/// Under `ibv_fork_init`, libibverbs keeps registered pages out of a child, which then hands their
/// addresses out again.
#[test]
fn a_child_that_drops_a_window_keeps_what_it_has_mapped_in_its_place() {
    isolated(|| {
        let (group, len) = (ThreadGroup::ranks(1).remove(0), page_size());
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
