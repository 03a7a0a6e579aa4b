//! A process in which another library, such as NCCL, has called `ibv_fork_init`.

use crate::rig::{self, Wire, bytes, fill, pages_of, remote};
use mrcache::{Access, ErrorKind};
use mrcache_rc::Status;
use testkit::{in_fork, isolated};

#[test]
#[ignore = "needs an RDMA device"]
fn a_child_keeps_the_pages_that_the_cache_has_registered() {
    isolated(|| {
        // SAFETY: the library's constructors have no preconditions, and that is the function's type.
        let _library = unsafe {
            let library = libloading::Library::new("libibverbs.so.1").unwrap();
            assert_eq!(
                library.get::<unsafe extern "C" fn() -> i32>(b"ibv_fork_init").unwrap()(),
                0
            );
            library
        };
        let (domain, cache) = rig::open();
        let (wire, pages) = (Wire::new(&domain), pages_of(1, 2));
        drop(cache.acquire_addr(pages.page(0), 8, Access::LOCAL_WRITE).unwrap());
        let held = cache.acquire_addr(pages.page(1), 8, Access::REMOTE_WRITE).unwrap();
        in_fork(|| assert!(bytes(pages.addr, pages.len).iter().all(|byte| *byte == 1)));

        fill(pages.addr, pages.len, 2);
        assert_eq!(wire.peer_writes(3, 8, remote(&held, pages.page(1))), Status::Success);
        assert_eq!(bytes(pages.page(1), 8), [3; 8]);

        drop(cache.acquire_addr(pages.page(0), 8, Access::LOCAL_WRITE).unwrap());
        let evictions = cache.counters().evictions;
        let error = cache.acquire_addr(0x1000, 8, Access::LOCAL_WRITE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unmapped, "{error}");
        assert_eq!(cache.counters().evictions, evictions);
    });
}
