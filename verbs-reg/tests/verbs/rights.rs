//! What a key lets a peer do, and what it does not.

use crate::rig::{self, Wire, bytes, local, pages_of, remote};
use mrcache::{Access, AcquireOptions, ErrorKind};
use mrcache_rc::{Local, Status};
use testkit::{isolated, page_size};
use verbs_reg::{Domain, Verbs};

#[test]
#[ignore = "needs an RDMA device"]
fn a_read_only_mapping_can_be_sent_and_read() {
    isolated(|| {
        let (domain, cache) = rig::open();
        let (wire, pages) = (Wire::new(&domain), pages_of(5, 2));
        // A cached, writable neighbour must not lend the request its rights.
        drop(cache.acquire_addr(pages.addr, page_size(), Access::REMOTE_WRITE).unwrap());
        let addr = pages.page(1);
        // SAFETY: the page is ours, and is not written again.
        assert_eq!(unsafe { libc::mprotect(addr as _, page_size(), libc::PROT_READ) }, 0);

        let handle = cache.acquire_addr(addr, 100, Access::LOCAL_READ).unwrap();
        assert_eq!(wire.send(local(&handle, addr, 100)), [5; 100]);
        let handle = cache.acquire_addr(addr, 100, Access::REMOTE_READ).unwrap();
        assert_eq!(wire.peer_reads(100, remote(&handle, addr)), Ok(vec![5; 100]));
        let error = cache.acquire_addr(addr, 100, Access::LOCAL_WRITE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protected, "{error}");

        static CONSTANT: [u8; 32] = [9; 32];
        let handle = cache.acquire(&CONSTANT, Access::LOCAL_READ).unwrap();
        assert_eq!(wire.send(local(&handle, CONSTANT.as_ptr() as usize, 32)), CONSTANT);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_write_with_a_read_only_key_fails_whatever_is_cached_nearby() {
    isolated(|| {
        let (domain, cache) = rig::open();
        let all = Access::REMOTE_READ | Access::REMOTE_WRITE;
        // Pages 2 and 3 are asked for. The other entry is the same, wider, inside, across, beside.
        for (first, count) in [(2, 2), (0, 6), (2, 1), (1, 2), (3, 2), (0, 2), (4, 2)] {
            for writable_first in [true, false] {
                let (wire, pages) = (Wire::new(&domain), pages_of(1, 6));
                let acquire = |first, count, access| {
                    cache.acquire_addr(pages.page(first), count * page_size(), access).unwrap()
                };
                let early = writable_first.then(|| acquire(first, count, all));
                drop(acquire(2, 2, Access::REMOTE_READ));
                let writable = early.unwrap_or_else(|| acquire(first, count, all));
                let readable = remote(&acquire(2, 2, Access::REMOTE_READ), pages.page(2));

                let allowed = remote(&writable, pages.page(first) + 8);
                assert_eq!(wire.peer_writes(2, 8, allowed), Status::Success);
                assert_eq!(bytes(pages.page(first) + 8, 8), [2; 8]);
                assert_eq!(wire.peer_reads(8, readable), Ok(vec![1; 8]));
                assert_eq!(wire.peer_writes(3, 8, readable), Status::RemoteAccessError);
                assert_eq!(bytes(pages.page(2), 8), [1; 8]);
            }
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_uncached_key_covers_its_bytes_alone_and_ends_with_its_handle() {
    isolated(|| {
        let (domain, cache) = rig::open();
        let pages = pages_of(1, 1);
        let _cached = cache.acquire_addr(pages.addr, pages.len, Access::REMOTE_WRITE).unwrap();
        let (addr, uncached) = (pages.addr + 100, AcquireOptions::new().uncached());
        let handle = cache.acquire_with(addr, 50, Access::REMOTE_WRITE, uncached).unwrap();
        for outside in [addr - 1, addr + 1] {
            let status = Wire::new(&domain).peer_writes(2, 50, remote(&handle, outside));
            assert_eq!(status, Status::RemoteAccessError);
        }

        let (wire, exposed) = (Wire::new(&domain), remote(&handle, addr));
        assert_eq!(wire.peer_writes(3, 50, exposed), Status::Success);
        drop(handle);
        assert_eq!(wire.peer_writes(4, 50, exposed), Status::RemoteAccessError);
        assert_eq!(bytes(addr - 1, 52), [&[1][..], &[3; 50], &[1]].concat());
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn every_set_of_rights_registers_with_and_without_relaxed_ordering() {
    isolated(|| {
        let domain = Domain::open_first().unwrap();
        let (wire, pages) = (Wire::new(&domain), pages_of(6, 1));
        let relaxed = Verbs::new(domain.clone()).with_relaxed_ordering().unwrap();
        for cache in [Verbs::new(domain), relaxed].map(rig::cache_on) {
            for access in (0..).map_while(Access::from_bits) {
                let handle = cache.acquire_addr(pages.addr, 16, access).unwrap();
                assert_eq!(wire.send(local(&handle, pages.addr, 16)), [6; 16], "{access:?}");
            }
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn one_request_gives_a_working_key_for_each_domain() {
    isolated(|| {
        let domains = [(); 3].map(|()| Domain::open_first().unwrap());
        let [first, others @ ..] = domains.clone();
        let cache = rig::cache_on(
            others.into_iter().try_fold(Verbs::new(first), Verbs::with_domain).unwrap(),
        );
        let pages = pages_of(7, 1);
        let handle = cache.acquire_addr(pages.addr, 16, Access::LOCAL_READ).unwrap();
        for (index, domain) in domains.iter().enumerate() {
            let lkey = handle.key().region(index).unwrap().lkey();
            assert_eq!(Wire::new(domain).send(Local { addr: pages.addr, len: 16, lkey }), [7; 16]);
        }
        assert!(handle.key().region(3).is_none());
    });
}
