//! A receive that is given up while it is posted.

use crate::rig::{self, Wire, fill};
use mrcache::Access;
use mrcache_rc::{Local, Status};
use testkit::isolated;

/// malloc keeps such a block mapped, and hands it out again.
const LEN: usize = 16 << 10;

#[test]
#[ignore = "needs an RDMA device"]
fn a_late_message_for_a_dropped_buffer_reaches_no_other() {
    isolated(|| {
        for is_still_registered in [true, false] {
            let (domain, cache) = rig::open();
            let wire = Wire::new(&domain);
            let owned = cache.acquire_owned(vec![0_u8; LEN], Access::LOCAL_WRITE).unwrap();
            let into = Local { addr: owned.range().start(), len: LEN, lkey: owned.key().lkey() };
            // SAFETY: that is what `Owned` promises.
            unsafe { wire.ours.post_recv(0, into) }.unwrap();
            let other_user = is_still_registered.then(|| owned.handle().clone());
            drop(owned);
            cache.reclaim().unwrap();

            let others: Vec<Vec<u8>> = (0..20).map(|_| vec![1; LEN]).collect();
            let is_reused = others.iter().any(|it| it.as_ptr().addr().abs_diff(into.addr) < LEN);
            assert_eq!(is_reused, !is_still_registered);
            fill(wire.peer(LEN).addr, LEN, 2);
            // SAFETY: the peer's memory is not used again.
            unsafe { wire.theirs.post_send(0, wire.peer(LEN)) }.unwrap();
            let status = wire.ours.wait().unwrap().status;
            assert_eq!(status == Status::Success, is_still_registered, "{status:?}");
            assert!(others.iter().all(|other| other == &[1; LEN]));
            drop(other_user);
        }
    });
}
