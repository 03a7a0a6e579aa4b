//! Each allocation fails in turn, on the stand-in.

use crate::stand_in::{ALWAYS, StandIn, on_stand_in};
use mrcache::{Access, AddrRange, Registrar, Request};
use std::io::Write;
use testkit::with_each_allocation_failing;
use verbs_reg::{Domain, Error, Verbs};

#[global_allocator]
static HEAP: testkit::FailingHeap = testkit::FailingHeap;

/// Checks that each call that made something has been followed by the one that frees it.
fn assert_nothing_is_left(nic: &StandIn, failing: &str) {
    let calls = nic.calls();
    let count = |name| {
        calls.iter().filter(|call| call.starts_with(name) && !call.starts_with(failing)).count()
    };
    for (make, free) in [
        ("get_device_list", "free_device_list"),
        ("open_device", "close_device"),
        ("alloc_pd", "dealloc_pd"),
        ("reg_mr", "dereg_mr"),
    ] {
        assert_eq!(count(make), count(free), "{calls:?}");
    }
}

/// Makes a registrar with everything that allocates, and registers with it.
fn register_on_both() -> Result<Option<i32>, Error> {
    let (first, text) = (Domain::open_first()?, "something for the closure to hold");
    // SAFETY: the domain outlives the borrower.
    drop(unsafe { Domain::from_raw(first.as_raw()) }?);
    let verbs = Verbs::new(first).with_domain(Domain::open("nic1")?)?;
    let verbs = verbs.on_retire(move |_, _| unreachable!("{text}"))?;
    let key = verbs.register(&Request::new(AddrRange::saturating(0x5000, 8), Access::LOCAL_READ));
    Ok(key.and_then(|key| verbs.deregister(key)).err().and_then(|error| error.errno()))
}

#[test]
fn registering_fails_cleanly_and_then_works() {
    on_stand_in(&[], |nic| {
        let count = with_each_allocation_failing(register_on_both, |outcome| {
            assert!(matches!(outcome, Ok(None | Some(libc::ENOMEM)) | Err(Error::OutOfMemory)));
            assert_nothing_is_left(&nic, "nothing");
            assert_eq!(register_on_both().unwrap(), None);
        });
        assert!(count >= 7, "{count}");
    });
}

#[test]
fn a_nics_refusal_needs_no_memory() {
    on_stand_in(&[], |nic| {
        nic.fail("reg_mr nic1", libc::ENOSPC, ALWAYS);
        with_each_allocation_failing(register_on_both, |outcome| {
            assert!(matches!(
                outcome,
                Ok(Some(libc::ENOSPC | libc::ENOMEM)) | Err(Error::OutOfMemory)
            ));
            assert_nothing_is_left(&nic, "reg_mr nic1");
        });
    });
}

#[test]
fn a_failure_to_open_is_shown_without_memory() {
    on_stand_in(&[], |nic| {
        nic.fail("alloc_pd nic1", libc::EACCES, ALWAYS);
        for (name, words) in [("nic1", "nic1 failed: Permission"), ("nic2", "has nic0, nic1")] {
            let show = || {
                let mut text = [0; 128];
                write!(&mut text[..], "{}", Domain::open(name).unwrap_err()).unwrap();
                text
            };
            with_each_allocation_failing(show, |text| {
                let text = String::from_utf8_lossy(&text);
                assert!(text.contains(words) || text.contains("out of memory"), "{text}");
                assert_nothing_is_left(&nic, "alloc_pd nic1");
            });
        }
    });
}
