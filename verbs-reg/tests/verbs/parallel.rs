//! Several NICs at once, on the stand-in and on a device.

use crate::stand_in::{ALWAYS, StandIn, on_stand_in};
use mrcache::{Access, AddrRange, Registrar, Request};
use verbs_reg::{Domain, Verbs};

const LARGE: usize = 64 << 20;

/// Seven domains on the first NIC, and the one at index 3 on the second.
fn eight(nic: &StandIn) -> Verbs {
    let [first, second] = nic.domains();
    let domain = |index| if index == 3 { second.clone() } else { first.clone() };
    (1..8).fold(Verbs::new(domain(0)), |verbs, index| verbs.with_domain(domain(index)).unwrap())
}

fn request(len: usize) -> Request {
    Request::new(AddrRange::saturating(1 << 32, len), Access::LOCAL_READ)
}

fn count(calls: &[String], prefix: &str) -> usize {
    calls.iter().filter(|call| call.starts_with(prefix)).count()
}

#[test]
fn a_large_range_has_all_eight_calls_under_way_at_once() {
    on_stand_in(&[], |nic| {
        let verbs = eight(&nic);
        nic.meet(8);
        let key = verbs.register(&request(LARGE)).unwrap();
        let lkeys: Vec<_> = (0..8).map(|index| key.region(index).unwrap().lkey()).collect();
        assert_eq!(lkeys, [100, 100, 100, 101, 100, 100, 100, 100]);
        verbs.deregister(key).unwrap();
        nic.meet(1); // The domains are freed one at a time.
        let calls = nic.calls();
        assert_eq!([count(&calls, "reg_mr"), count(&calls, "dereg_mr")], [8, 8]);
    });
}

#[test]
fn one_refusal_undoes_the_others_and_is_named() {
    on_stand_in(&[], |nic| {
        let verbs = eight(&nic);
        nic.fail("reg_mr nic1", libc::ENOSPC, ALWAYS);
        let error = verbs.register(&request(LARGE)).unwrap_err();
        assert_eq!(error.errno(), Some(libc::ENOSPC));
        assert!(error.to_string().contains("index 3"), "{error}");
        let calls = nic.calls();
        assert_eq!([count(&calls, "reg_mr nic0"), count(&calls, "dereg_mr nic0")], [7, 7]);
    });
}

#[test]
fn a_failure_to_deregister_stops_no_other() {
    on_stand_in(&[], |nic| {
        let verbs = eight(&nic);
        nic.fail("dereg_mr nic1", libc::EBUSY, 1);
        let error = verbs.deregister(verbs.register(&request(LARGE)).unwrap()).unwrap_err();
        assert!(error.to_string().contains("index 3"), "{error}");
        assert_eq!(count(&nic.calls(), "dereg_mr"), 8);
    });
}

#[test]
fn a_small_range_stays_on_the_callers_thread_and_so_does_one_without_threads() {
    on_stand_in(&[], |nic| {
        let verbs = eight(&nic);
        let calls_from_elsewhere = |len| {
            verbs.deregister(verbs.register(&request(len)).unwrap()).unwrap();
            assert_eq!(nic.calls().len(), 16);
            nic.calls_from_other_threads()
        };
        assert_eq!(calls_from_elsewhere(1 << 20), 0);
        testkit::deny(libc::SYS_clone, libc::EAGAIN);
        testkit::deny(libc::SYS_clone3, libc::EAGAIN);
        assert_eq!(calls_from_elsewhere(LARGE), 0);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn real_domains_pin_all_or_none_under_the_lock_limit() {
    const LEN: usize = 8 << 20;
    testkit::isolated(|| {
        let with_domains = |count| {
            let open = || Domain::open_first().unwrap();
            (1..count).fold(Verbs::new(open()), |verbs, _| verbs.with_domain(open()).unwrap())
        };
        let (three, five) = (with_domains(3), with_domains(5));
        let pages = testkit::Pages::new(LEN / testkit::page_size());
        let request = Request::new(AddrRange::saturating(pages.addr, LEN), Access::LOCAL_WRITE);
        let pinned = || mrcache_process::size_in_file(c"/proc/self/status", "VmPin:").unwrap();
        testkit::drop_privileges(4 * LEN as u64);

        let key = three.register(&request).unwrap();
        assert_eq!(pinned(), 3 * LEN);
        three.deregister(key).unwrap();
        assert_eq!(five.register(&request).unwrap_err().errno(), Some(libc::ENOMEM));
        assert_eq!(pinned(), 0);
    });
}
