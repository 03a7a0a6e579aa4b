//! What the registrar declares of its devices, and the defaults that follow.

use crate::rig::{self, Wire, local, pages_of, remote};
use crate::stand_in::on_stand_in;
use mrcache::{Access, AcquireOptions, Capabilities, ErrorKind, Registrar};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use testkit::{Pages, isolated};
use verbs_reg::Verbs;

#[test]
fn the_least_of_the_devices_limits_is_declared() {
    on_stand_in(&[], |nic| {
        let [first, second] = nic.domains();
        let nested = Capabilities::new().nested_rights().pins_pages().most_registrations(50_000);
        let one = nested.largest_registration(1 << 40).lock_charges(1);
        assert_eq!(Verbs::new(first.clone()).capabilities(), one.unpin_at_fork());
        assert_eq!(Verbs::new(first.clone()).on_retire(|_, _| ()).unwrap().capabilities(), one);

        let both = Verbs::new(first).with_domain(second).unwrap();
        let declared = nested.largest_registration(1 << 32).lock_charges(2).unpin_at_fork();
        assert_eq!(both.capabilities(), declared);
        let error =
            rig::cache_on(both).acquire_addr(1 << 36, 1 << 33, Access::LOCAL_READ).unwrap_err();
        assert_eq!(
            (error.kind(), nic.calls().iter().any(|it| it.starts_with("reg"))),
            (ErrorKind::TooLarge, false)
        );
    });
}

#[test]
fn the_callers_dmabuf_goes_to_the_nic_with_its_offset() {
    on_stand_in(&[], |nic| {
        let [domain, _other] = nic.domains();
        let cache = rig::cache_on(Verbs::new(domain));
        // SAFETY: the name is a C string, and the new descriptor outlasts the requests.
        let (file, options) = unsafe {
            let file = File::from_raw_fd(libc::memfd_create(c"dma-buf".as_ptr(), 0));
            let options = AcquireOptions::new().dmabuf(file.as_raw_fd(), 0x3000);
            (file, options)
        };
        file.set_len(1 << 20).unwrap();
        for _ in 0..2 {
            drop(cache.acquire_with(1 << 36, 0x500, Access::LOCAL_READ, options).unwrap());
        }
        assert_eq!(nic.calls(), ["reg_dmabuf_mr nic0 0x1000000000+0x500 offset=12288"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn forty_thousand_small_regions_are_all_cached() {
    isolated(|| {
        let ((_domain, cache), memory) = (rig::open(), Pages::new(40_000));
        for _ in 0..2 {
            (0..40_000).for_each(|at| {
                drop(cache.acquire_addr(memory.page(at), 64, Access::LOCAL_READ).unwrap())
            });
        }
        assert_eq!((cache.counters().misses, cache.counters().hits), (40_000, 40_000));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn one_registration_serves_a_buffer_that_is_sent_received_into_and_read() {
    isolated(|| {
        let (domain, cache) = rig::open();
        let (wire, pages) = (Wire::new(&domain), pages_of(5, 2));
        let uses = [Access::LOCAL_READ, Access::LOCAL_WRITE, Access::REMOTE_READ];
        let acquire = |access| cache.acquire_addr(pages.addr, pages.len, access).unwrap();
        drop(uses.map(acquire));
        let [send, _, read] = uses.map(acquire);
        cache.reclaim().unwrap();
        assert_eq!((cache.counters().registrations, cache.counters().hits), (1, 3));
        assert_eq!(wire.send(local(&send, pages.addr, 100)), [5; 100]);
        assert_eq!(wire.peer_reads(100, remote(&read, pages.addr)), Ok(vec![5; 100]));
        assert_eq!(
            wire.peer_writes(1, 8, remote(&read, pages.addr)),
            mrcache_rc::Status::RemoteAccessError
        );
    });
}
