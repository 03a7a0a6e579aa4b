//! GPU memory, from a pretended GPU: one allocation at an address where nothing is mapped.

use crate::rig::{self, cache_on};
use crate::stand_in::{ALWAYS, StandIn, on_stand_in};
use mrcache::monitor::{Allocation, DeviceMonitor, Monitor, Refusal, Role, Unwatchable};
use mrcache::{Access, AcquireOptions, AddrRange, Cache, DmaBuf, ErrorKind, MemoryKind};
use mrcache::{Config, Registrar, RegistrarError, Request};
use std::fs::{self, File};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use testkit::{Pages, drop_privileges, page_size};
use verbs_reg::{Domain, Verbs};

/// Above all host memory, so that the stand-in can tell the two apart.
const BASE: usize = 0x00f0_0000_0000_0000;
const LEN: usize = 0x10000;

struct Gpu {
    exports: AtomicBool,
    can_be_pinned: AtomicBool,
}

static GPU: Gpu = Gpu { exports: AtomicBool::new(true), can_be_pinned: AtomicBool::new(true) };
mrcache::monitor::register_monitor!(GPU);

impl Monitor for Gpu {
    fn name(&self) -> &'static str {
        "pretended-gpu"
    }

    fn start(&self) -> Result<(), Refusal> {
        Ok(())
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        unreachable!("a device monitor watches no host memory")
    }

    fn as_device(&self) -> Option<&dyn DeviceMonitor> {
        Some(self)
    }
}

impl DeviceMonitor for Gpu {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }

    fn is_in_use(&self) -> bool {
        true
    }

    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        let range = AddrRange::new(BASE, 64 * LEN).unwrap();
        let is_ours = (range.start()..range.end()).contains(&addr);
        Ok(is_ours.then_some(Allocation::new(MemoryKind::Cuda, 0, range, 1)))
    }

    fn watch_allocation(&self, _: &Allocation) -> Result<(), Unwatchable> {
        Ok(())
    }

    fn is_current(&self, _: &Allocation) -> bool {
        true
    }

    fn obstacle(&self, _: &Allocation) -> Option<&'static str> {
        (!self.can_be_pinned.load(Relaxed)).then_some("it was not made for RDMA")
    }

    fn export(&self, _: &Allocation, range: AddrRange) -> Result<DmaBuf, Refusal> {
        if !self.exports.load(Relaxed) {
            return Err(Refusal::new("the driver is too old to export"));
        }
        Ok(DmaBuf::new(File::open("/dev/null").unwrap().into(), (range.start() - BASE) as u64))
    }
}

/// A cache in which each slice of the allocation has a registration of its own.
fn slicing(registrar: Verbs) -> Cache<Verbs> {
    let config = Config::from_env().and_then(|it| it.with_options("whole_allocations=off"));
    Cache::new(registrar, config.unwrap()).unwrap()
}

fn open(nic: &StandIn) -> Cache<Verbs> {
    let [domain, _] = nic.domains();
    let cache = slicing(Verbs::new(domain));
    nic.calls();
    cache
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn assert_says(error: &mrcache::Error, parts: &[&str]) {
    assert_eq!(error.kind(), ErrorKind::RegistrarFailed, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "no {part:?} in: {error}");
    }
}

#[test]
fn it_is_registered_as_a_dmabuf_and_the_descriptor_closed() {
    on_stand_in(&[], |nic| {
        let cache = open(&nic);
        let before = descriptors();
        for _ in 0..2 {
            drop(cache.acquire_addr(BASE + LEN, LEN, Access::REMOTE_READ).unwrap());
        }
        let uncached = AcquireOptions::new().uncached();
        drop(cache.acquire_with(BASE + 100, 0x10, Access::LOCAL_WRITE, uncached).unwrap());
        let expected = [
            "reg_dmabuf_mr nic0 0xf0000000010000+0x10000 offset=65536 REMOTE_READ",
            "reg_dmabuf_mr nic0 0xf0000000000064+0x10 offset=100 LOCAL_WRITE",
            "dereg_mr nic0",
        ];
        assert_eq!(nic.calls(), expected);
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn each_nic_falls_back_to_peer_memory_by_itself() {
    on_stand_in(&[], |nic| {
        let [first, second] = nic.domains();
        let cache = slicing(Verbs::new(first).with_domain(second).unwrap());
        nic.fail("reg_dmabuf_mr nic0", libc::EOPNOTSUPP, ALWAYS);
        drop(cache.acquire_addr(BASE, LEN, Access::LOCAL_READ).unwrap());
        let expected = [
            "reg_dmabuf_mr nic0 0xf0000000000000+0x10000 offset=0",
            "reg_mr nic0 0xf0000000000000+0x10000",
            "reg_dmabuf_mr nic1 0xf0000000000000+0x10000 offset=0",
        ];
        assert_eq!(nic.calls(), expected);
        assert!(!cache.registrar().uses_only_dmabufs());
    });
}

#[test]
fn by_default_one_dmabuf_serves_every_slice_that_fits_in_bar1() {
    on_stand_in(&[], |nic| {
        let [domain, _] = nic.domains();
        let cache = cache_on(Verbs::new(domain));
        let acquire =
            |n| drop(cache.acquire_addr(BASE + n * LEN, LEN, Access::LOCAL_READ).unwrap());
        nic.calls();
        (0..64).for_each(acquire);
        assert_eq!(nic.calls(), ["reg_dmabuf_mr nic0 0xf0000000000000+0x400000 offset=0"]);
        assert!(cache.registrar().uses_only_dmabufs());

        cache.flush().unwrap();
        GPU.exports.store(false, Relaxed);
        nic.fail("reg_mr", libc::EFAULT, 1);
        acquire(1);
        assert_eq!(cache.counters().pinned_bytes, LEN as u64);
    });
}

#[test]
fn with_no_export_it_is_peer_memory_or_an_error_that_names_both_routes() {
    on_stand_in(&[], |nic| {
        let cache = open(&nic);
        GPU.exports.store(false, Relaxed);
        nic.fail("reg_mr", libc::EFAULT, 1);
        let error = cache.acquire_addr(BASE + LEN, LEN, Access::LOCAL_READ).unwrap_err();
        assert_says(&error, &["too old to export", "Bad address", "nvidia-peermem"]);

        nic.calls();
        drop(cache.acquire_addr(BASE, LEN, Access::LOCAL_READ).unwrap());
        assert_eq!(nic.calls(), ["reg_mr nic0 0xf0000000000000+0x10000"]);
    });
}

#[test]
#[cfg(not(feature = "link"))]
fn a_library_with_no_dmabuf_call_is_named() {
    on_stand_in(&["-DOLD"], |nic| {
        let cache = open(&nic);
        let before = descriptors();
        nic.fail("reg_mr", libc::EFAULT, 1);
        let error = cache.acquire_addr(BASE, LEN, Access::LOCAL_READ).unwrap_err();
        assert_says(&error, &["ibv_reg_dmabuf_mr", "rdma-core 34"]);
        drop(cache.acquire_addr(BASE, LEN, Access::LOCAL_READ).unwrap());
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn a_full_dmabuf_route_makes_the_cache_evict_and_retry() {
    on_stand_in(&[], |nic| {
        let cache = open(&nic);
        nic.fail("reg_mr", libc::EFAULT, ALWAYS);
        drop(cache.acquire_addr(BASE, LEN, Access::LOCAL_READ).unwrap());
        nic.fail("reg_dmabuf_mr", libc::ENOMEM, 2);
        drop(cache.acquire_addr(BASE + 2 * LEN, LEN, Access::LOCAL_READ).unwrap());
        assert_eq!(cache.counters().evictions, 1);
    });
}

#[test]
fn a_full_bar1_evicts_device_memory_alone_and_retries() {
    on_stand_in(&[], |nic| {
        let (cache, host) = (open(&nic), Pages::new(1));
        let acquire = |n: usize| cache.acquire_addr(BASE + n * LEN, LEN, Access::LOCAL_READ);
        GPU.exports.store(false, Relaxed);
        nic.limit(BASE, 2, libc::EFAULT);
        drop(cache.acquire_addr(host.addr, 8, Access::LOCAL_READ).unwrap());
        (0..6).for_each(|n| drop(acquire(n).unwrap()));
        assert_eq!(cache.counters().evictions, 4);

        GPU.can_be_pinned.store(false, Relaxed);
        let error = acquire(6).unwrap_err();
        assert_says(&error, &["not made for RDMA"]);
        assert!(!error.to_string().contains("peermem"), "{error}");
        GPU.can_be_pinned.store(true, Relaxed);
        let beyond = cache.acquire_addr(BASE + 63 * LEN, 2 * LEN, Access::LOCAL_READ).unwrap_err();
        assert_eq!((beyond.kind(), cache.counters().evictions), (ErrorKind::Unmapped, 4));

        let _held = [4, 5].map(|n| acquire(n).unwrap());
        let error = acquire(6).unwrap_err();
        assert!(error.kind() == ErrorKind::RegistrarFull && error.to_string().contains("BAR1"));
        assert_eq!(cache.counters().registrations, 3, "the host's entry was evicted");
    });
}

#[test]
fn only_peer_memory_counts_against_the_lock_limit() {
    on_stand_in(&[], |nic| {
        drop_privileges(4 * LEN as u64);
        let (cache, host) = (open(&nic), Pages::new(4 * LEN / page_size()));
        let acquire = |n, len| cache.acquire_addr(BASE + n * LEN, len * LEN, Access::LOCAL_READ);
        assert_eq!(acquire(0, 32).unwrap().uncached(), None);
        // The host's share is half of the limit, and making room in it spares the dma-buf.
        for n in 0..4 {
            let handle = cache.acquire_addr(host.addr + n * LEN, LEN, Access::LOCAL_READ).unwrap();
            assert_eq!(handle.uncached(), None);
        }
        drop(acquire(0, 32).unwrap());
        assert_eq!((cache.counters().evictions, cache.counters().hits), (2, 1));

        cache.flush().unwrap();
        GPU.exports.store(false, Relaxed);
        (0..4).for_each(|n| drop(acquire(n, 1).unwrap()));
        assert_eq!(cache.counters().pinned_bytes, 2 * LEN as u64);
        nic.fail("reg_mr", libc::ENOMEM, ALWAYS);
        assert_eq!(acquire(8, 8).unwrap_err().kind(), ErrorKind::LockLimit);
        assert_eq!(cache.counters().pinned_bytes, 2 * LEN as u64);
    });
}

#[test]
fn a_right_that_the_nic_lacks_is_not_blamed_on_the_gpus_modules() {
    on_stand_in(&[], |nic| {
        nic.lack(Access::REMOTE_ATOMIC.bits());
        let error = open(&nic).acquire_addr(BASE, LEN, Access::REMOTE_ATOMIC).unwrap_err();
        assert_says(&error, &["does not grant REMOTE_ATOMIC"]);
        assert!(!error.to_string().contains("peermem"), "{error}");
    });
}

#[test]
fn a_refusal_of_both_routes_needs_no_memory() {
    /// Keeps the request, which only a cache can make for device memory.
    struct Keeper(OnceLock<Request>);
    impl Registrar for Keeper {
        type Key = ();
        fn register(&self, request: &Request) -> Result<(), RegistrarError> {
            self.0.get_or_init(|| *request);
            Ok(())
        }
        fn deregister(&self, (): ()) -> Result<(), RegistrarError> {
            Ok(())
        }
    }
    on_stand_in(&[], |nic| {
        let cache = Cache::new(Keeper(OnceLock::new()), Config::default()).unwrap();
        drop(cache.acquire_addr(BASE, LEN, Access::LOCAL_READ).unwrap());
        let request = cache.registrar().0.get().unwrap();
        nic.fail("reg_", libc::EFAULT, ALWAYS);
        let register = || Some(Verbs::new(Domain::open_first().ok()?).register(request));
        for exports in [true, false] {
            GPU.exports.store(exports, Relaxed);
            testkit::with_each_allocation_failing(register, |outcome| {
                assert!(outcome.is_none_or(|it| it.unwrap_err().errno() == Some(libc::EFAULT)));
            });
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_real_stack_refuses_both_routes_and_the_error_says_so() {
    testkit::isolated(|| {
        let (_, cache) = rig::open();
        let before = descriptors();
        let error = cache.acquire_addr(BASE, LEN, Access::LOCAL_WRITE).unwrap_err();
        assert_says(&error, &["CUDA memory", "ibv_reg_dmabuf_mr: ", "ibv_reg_mr: Bad address"]);
        assert_eq!(descriptors(), before);
    });
}
