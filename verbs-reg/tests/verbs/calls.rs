//! Which calls the registrar makes for host memory, on the stand-in.

use crate::stand_in::on_stand_in;
use mrcache::{Access, AddrRange, Registrar, Request};
use verbs_reg::{Domain, Error, Key, Verbs};

fn request(access: Access) -> Request {
    Request::new(AddrRange::new(0x5000, 0x30).unwrap(), access)
}

#[test]
fn a_key_fits_in_the_caches_entry() {
    assert_eq!(size_of::<Key>(), 2 * size_of::<usize>());
}

#[test]
fn rights_become_flags_with_the_implied_ones_added() {
    on_stand_in(&[], |nic| {
        let [domain, _] = &nic.domains();
        let plain = Verbs::new(domain.clone());
        let relaxed = Verbs::new(domain.clone()).with_relaxed_ordering().unwrap();
        for (access, flags) in [
            (Access::LOCAL_READ, ""),
            (Access::LOCAL_WRITE, " LOCAL_WRITE"),
            (Access::REMOTE_READ, " REMOTE_READ"),
            (Access::REMOTE_WRITE, " LOCAL_WRITE REMOTE_WRITE"),
            (Access::REMOTE_ATOMIC, " LOCAL_WRITE REMOTE_ATOMIC"),
            (Access::LOCAL_WRITE | Access::REMOTE_READ, " LOCAL_WRITE REMOTE_READ"),
        ] {
            plain.register(&request(access)).unwrap();
            relaxed.register(&request(access)).unwrap();
            let expected = [
                format!("reg_mr nic0 0x5000+0x30{flags}"),
                format!("reg_mr_iova2 nic0 0x5000+0x30{flags} RELAXED_ORDERING"),
            ];
            assert_eq!(nic.calls(), expected);
        }
    });
}

#[test]
#[cfg(not(feature = "link"))]
fn an_old_library_registers_but_refuses_relaxed_ordering() {
    on_stand_in(&["-DOLD"], |nic| {
        let [domain, _] = nic.domains();
        let verbs = Verbs::new(domain);
        verbs.register(&request(Access::LOCAL_READ)).unwrap();
        assert!(matches!(verbs.with_relaxed_ordering(), Err(Error::NoRelaxedOrdering)));
    });
}

#[test]
fn several_nics_register_all_or_none_and_deregister_past_a_failure() {
    on_stand_in(&[], |nic| {
        let [first, second] = nic.domains();
        let verbs = Verbs::new(first).with_domain(second).unwrap();
        nic.fail("reg_mr nic1", libc::ENOSPC, 1);
        let error = verbs.register(&request(Access::LOCAL_READ)).unwrap_err();
        assert_eq!(error.errno(), Some(libc::ENOSPC));
        assert_eq!(nic.calls()[2..], ["dereg_mr nic0"]);

        let key = verbs.register(&request(Access::LOCAL_READ)).unwrap();
        let second = key.region(1).unwrap();
        assert_eq!([key.lkey(), key.rkey(), second.lkey(), second.rkey()], [100, 200, 101, 201]);
        nic.fail("dereg_mr nic0", libc::EBUSY, 1);
        assert_eq!(verbs.deregister(key).unwrap_err().errno(), Some(libc::EBUSY));
        assert_eq!(nic.calls()[2..], ["dereg_mr nic0", "dereg_mr nic1"]);
    });
}

#[test]
fn only_a_domain_that_we_opened_is_freed() {
    on_stand_in(&[], |nic| {
        let [opened, _other] = nic.domains();
        // SAFETY: the domain outlives the borrower.
        drop(unsafe { Domain::from_raw(opened.as_raw()) }.unwrap());
        drop(opened.clone());
        assert!(nic.calls().is_empty());
        drop(opened);
        assert_eq!(nic.calls(), ["dealloc_pd nic0", "close_device nic0"]);
    });
}

#[test]
fn a_failure_to_open_names_the_call_and_leaks_nothing() {
    on_stand_in(&[], |nic| {
        nic.fail("get_device_list", libc::ENOSYS, 1);
        assert!(matches!(Domain::open("nic1"), Err(Error::NoDevice)));
        for (call, last) in [("open_device", "free_device_list"), ("alloc_pd", "close_device nic1")]
        {
            nic.fail(call, libc::EACCES, 1);
            let text = Domain::open("nic1").unwrap_err().to_string();
            assert!(text.starts_with(&format!("ibv_{call} on nic1 failed: Permission")), "{text}");
            assert_eq!(nic.calls().last().unwrap(), last);
        }
    });
}

#[test]
fn a_child_leaves_its_parents_domain_alone_even_where_madvise_is_denied() {
    on_stand_in(&[], |nic| {
        testkit::deny(libc::SYS_madvise, libc::EPERM);
        let [domain, _other] = nic.domains();
        let verbs = Verbs::new(domain);
        testkit::in_fork(|| {
            assert_eq!(verbs.register(&request(Access::LOCAL_READ)).unwrap_err().errno(), None);
            drop(verbs);
            assert!(nic.calls().is_empty());
        });
    });
}
