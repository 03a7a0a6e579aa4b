//! Has the C compiler compare `sys.rs` with <infiniband/verbs.h>.

use crate::sys::*;
use std::mem::offset_of;

/// Assertions in C for fields of the same name, then for those named otherwise.
macro_rules! offsets {
    ($rust:ty = $c:literal: $($field:ident)*; $($ours:ident = $theirs:literal)*) => {
        [$((stringify!($field), offset_of!($rust, $field)),)* $(($theirs, offset_of!($rust, $ours)),)*]
            .map(|(field, offset)| format!("offsetof(struct ibv_{}, {field}) == {offset}", $c))
    };
}

#[test]
fn the_declarations_match_the_header() {
    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        return testkit::skip("libibverbs' headers are not installed");
    }
    let mut claims: Vec<_> =
        CONSTANTS.iter().map(|(name, value)| format!("IBV_{name} == {value}")).collect();
    claims.extend(offsets!(Context = "context":;
        poll_cq = "ops.poll_cq" post_send = "ops.post_send" post_recv = "ops.post_recv"));
    claims.extend(offsets!(Pd = "pd": context;));
    claims.extend(offsets!(Qp = "qp": qp_num;));
    claims.extend(offsets!(PortAttr = "port_attr": state active_mtu gid_tbl_len lid link_layer;));
    claims.extend(offsets!(GidEntry = "gid_entry": gid gid_index gid_type;));
    claims.extend(offsets!(QpInitAttr = "qp_init_attr": send_cq recv_cq qp_type sq_sig_all;
        max_send_wr = "cap.max_send_wr" max_recv_wr = "cap.max_recv_wr"
        max_send_sge = "cap.max_send_sge" max_recv_sge = "cap.max_recv_sge"));
    claims.extend(offsets!(AhAttr = "ah_attr": dlid is_global port_num;
        dgid = "grh.dgid" sgid_index = "grh.sgid_index" hop_limit = "grh.hop_limit"));
    claims
        .extend(offsets!(QpAttr = "qp_attr": qp_state path_mtu dest_qp_num qp_access_flags ah_attr
        max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry;));
    claims.extend(offsets!(Sge = "sge": addr length lkey;));
    claims.extend(offsets!(SendWr = "send_wr": wr_id next sg_list num_sge opcode send_flags;
        remote_addr = "wr.rdma.remote_addr" rkey = "wr.rdma.rkey"));
    claims.extend(offsets!(RecvWr = "recv_wr": wr_id next sg_list num_sge;));
    claims.extend(offsets!(Wc = "wc": wr_id status byte_len;));
    let sizes = [
        ("ah_attr", size_of::<AhAttr>()),
        ("gid_entry", size_of::<GidEntry>()),
        ("qp_attr", size_of::<QpAttr>()),
        ("qp_init_attr", size_of::<QpInitAttr>()),
        ("recv_wr", size_of::<RecvWr>()),
        ("send_wr", size_of::<SendWr>()),
        ("wc", size_of::<Wc>()),
    ];
    claims.extend(sizes.map(|(name, size)| format!("sizeof(struct ibv_{name}) == {size}")));
    claims.push(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<PortAttr>()));

    let mut source = String::from("#include <infiniband/verbs.h>\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let file = testkit::scratch_dir("rc-layout").join("layout.c");
    std::fs::write(&file, source).unwrap();
    testkit::run(testkit::cc().arg("-fsyntax-only").arg(file));
}
