//! The ways in which real providers refuse, on the stand-in.

use crate::rig::cache_on;
use crate::stand_in::{ALWAYS, StandIn, on_stand_in};
use libc::{EAGAIN, EBUSY, EINVAL, EIO, ENOMEM};
use mrcache::{Access, Cache, ErrorKind, Handle};
use testkit::{Pages, drop_privileges, page_size};
use verbs_reg::Verbs;

/// What mlx5, EFA and irdma, then bnxt_re, then rxe answer when they are full.
const FULL: [i32; 5] = [ENOMEM, EAGAIN, EIO, EINVAL, EBUSY];

fn open(nic: &StandIn) -> Cache<Verbs> {
    let [domain, _] = nic.domains();
    cache_on(Verbs::new(domain))
}

fn page(
    cache: &Cache<Verbs>,
    pages: &Pages,
    index: usize,
) -> Result<Handle<Verbs>, mrcache::Error> {
    cache.acquire_addr(pages.page(index), 8, Access::LOCAL_WRITE)
}

#[test]
fn a_full_nic_evicts_and_retries_whatever_its_errno() {
    on_stand_in(&[], |nic| {
        let pages = Pages::new(24);
        for errno in FULL {
            nic.limit(0, 8, errno);
            let cache = open(&nic);
            for index in 0..24 {
                assert_eq!(page(&cache, &pages, index).unwrap().uncached(), None);
            }
            assert_eq!(cache.counters().evictions, 16, "errno {errno}");
        }
    });
}

#[test]
fn threads_that_compete_for_a_full_nic_are_all_served() {
    on_stand_in(&[], |nic| {
        let pages = Pages::new(256);
        nic.limit(0, 16, EINVAL);
        let (cache, pages) = (&open(&nic), &pages);
        std::thread::scope(|scope| {
            for first in [0, 64, 128, 192] {
                scope.spawn(move || {
                    (0..2000).for_each(|n| drop(page(cache, pages, first + n % 64).unwrap()));
                });
            }
        });
    });
}

#[test]
fn a_nic_that_is_full_of_held_entries_is_blamed_and_the_lock_limit_is_not() {
    on_stand_in(&[], |nic| {
        drop_privileges(64 * page_size() as u64);
        let pages = Pages::new(3);
        for errno in FULL {
            nic.limit(0, 2, errno);
            let cache = open(&nic);
            let _held = [0, 1].map(|index| page(&cache, &pages, index).unwrap());
            let error = page(&cache, &pages, 2).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::RegistrarFull, "{error}");
            let said = std::io::Error::from_raw_os_error(errno).to_string();
            assert!(error.to_string().contains(&said), "{error}");
        }
    });
}

#[test]
fn a_bad_request_evicts_nothing() {
    on_stand_in(&[], |nic| {
        let (cache, pages) = (open(&nic), Pages::new(8));
        (0..4).for_each(|index| drop(page(&cache, &pages, index).unwrap()));
        for (index, errno) in [(4, EINVAL), (5, EIO)] {
            nic.fail(&format!("reg_mr nic0 {:#x}+", pages.page(index)), errno, ALWAYS);
            let error = page(&cache, &pages, index).unwrap_err();
            assert_eq!((error.kind(), error.errno()), (ErrorKind::RegistrarFailed, Some(errno)));
        }
        // After `ibv_fork_init`, this is the answer for memory that is not mapped.
        nic.fail("reg_mr nic0 0x1000+", ENOMEM, ALWAYS);
        let error = cache.acquire_addr(0x1000, 8, Access::LOCAL_WRITE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unmapped, "{error}");
        assert_eq!((cache.counters().evictions, cache.counters().registrations), (0, 4));
    });
}

#[test]
fn the_rights_that_a_nic_lacks_are_named() {
    on_stand_in(&[], |nic| {
        let (cache, pages) = (open(&nic), Pages::new(2));
        drop(page(&cache, &pages, 1).unwrap());
        nic.lack((Access::REMOTE_WRITE | Access::REMOTE_ATOMIC).bits());
        for (access, named) in [
            (Access::REMOTE_ATOMIC | Access::REMOTE_READ, "grant REMOTE_ATOMIC,"),
            (Access::REMOTE_ATOMIC | Access::REMOTE_WRITE, "grant REMOTE_WRITE | REMOTE_ATOMIC,"),
        ] {
            let error = cache.acquire_addr(pages.addr, 8, access).unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
        drop(cache.acquire_addr(pages.addr, 8, Access::REMOTE_READ).unwrap());
        assert_eq!((cache.counters().evictions, cache.counters().registrations), (0, 2));
    });
}

#[test]
fn the_target_of_a_read_needs_remote_write_only_on_iwarp() {
    on_stand_in(&[], |nic| {
        let rights = nic.domains().map(|domain| domain.read_target_access());
        assert_eq!(rights, [Access::LOCAL_WRITE, Access::REMOTE_WRITE]);
    });
}
