//! Empty messages need no registration. verbs-reg's tests move real bytes.

use mrcache_rc::{Address, Local, QueuePair, Status};
use verbs_reg::Domain;

#[test]
#[ignore = "needs an RDMA device: cargo xtask guest --test -p mrcache-rc"]
fn a_send_meets_a_receive() {
    let domain = Domain::open_first().unwrap();
    let (sender, receiver) = QueuePair::pair(&domain, &domain).unwrap();
    assert_eq!(Address::from_bytes(sender.address().to_bytes()), sender.address());
    let empty = Local { addr: 0, len: 0, lkey: 0 };
    // SAFETY: no byte moves.
    unsafe {
        receiver.post_recv(7, empty).unwrap();
        sender.post_send(8, empty).unwrap();
    }
    for (end, wr_id) in [(&receiver, 7), (&sender, 8)] {
        let completion = end.wait().unwrap();
        assert_eq!((completion.wr_id, completion.status), (wr_id, Status::Success));
        assert!(end.poll().unwrap().is_none());
    }
}
