//! An ordinary user, with little memory to pin.

use crate::rig::{self, PEER_LEN, Wire, fill, local, pinned_bytes};
use mrcache::{Access, ErrorKind};
use testkit::{Pages, drop_privileges, isolated, isolated_with, page_size};
use verbs_reg::{Domain, Verbs};

const LIMIT: usize = 1 << 20;

#[test]
#[ignore = "needs an RDMA device"]
fn a_working_set_of_ten_times_the_limit_runs_through() {
    // By default the cache keeps below the limit. With no bound it learns from the kernel's refusal.
    for options in [&[][..], &[("MRCACHE_MAX_BYTES", "inf")]] {
        isolated_with(
            |command| _ = command.envs(options.iter().copied()),
            || {
                drop_privileges(LIMIT as u64);
                let (domain, cache) = rig::open();
                let (wire, pages) = (Wire::new(&domain), Pages::new(10 * LIMIT / page_size()));
                let buffers = (pages.addr..pages.addr + pages.len).step_by(PEER_LEN);
                for (count, addr) in buffers.clone().chain(buffers).enumerate() {
                    let value = count as u8;
                    fill(addr, PEER_LEN, value);
                    let handle = cache.acquire_addr(addr, PEER_LEN, Access::LOCAL_READ).unwrap();
                    assert!(wire.send(local(&handle, addr, PEER_LEN)) == [value; PEER_LEN]);
                }
                assert!(cache.counters().evictions >= (19 * LIMIT / PEER_LEN) as u64);
            },
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_request_above_the_limit_names_the_limit_and_its_size() {
    isolated(|| {
        drop_privileges(LIMIT as u64);
        let (_, cache) = rig::open();
        let pages = Pages::new(3 * LIMIT / page_size());
        let error = cache.acquire_addr(pages.addr, pages.len, Access::LOCAL_WRITE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockLimit);
        for part in ["RLIMIT_MEMLOCK", "1048576 bytes", "3145728 bytes"] {
            assert!(error.to_string().contains(part), "no {part:?} in: {error}");
        }
        drop(cache.acquire_addr(pages.addr, LIMIT / 4, Access::LOCAL_WRITE).unwrap());
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_failure_in_the_second_domain_unpins_the_first() {
    isolated(|| {
        drop_privileges(LIMIT as u64);
        let [first, second] = [(); 2].map(|()| Domain::open_first().unwrap());
        let cache = rig::cache_on(Verbs::new(first).with_domain(second).unwrap());
        let (pages, before) = (Pages::new(3 * LIMIT / 4 / page_size()), pinned_bytes());
        let error = cache.acquire_addr(pages.addr, pages.len, Access::LOCAL_WRITE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockLimit);
        assert!(error.to_string().contains("domain at index 1"), "{error}");
        assert_eq!(pinned_bytes(), before);

        let _handle = cache.acquire_addr(pages.addr, LIMIT / 4, Access::LOCAL_WRITE).unwrap();
        assert_eq!(pinned_bytes(), before + LIMIT / 2);
    });
}
