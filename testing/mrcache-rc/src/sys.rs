//! Declarations from <infiniband/verbs.h>. `layout.rs` checks them against that header.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::ManuallyDrop;

pub type Opaque = *mut c_void;

/// Declares the constants, and lists them for the test.
macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    ACCESS_REMOTE_WRITE = 2, ACCESS_REMOTE_READ = 4, ACCESS_REMOTE_ATOMIC = 8,
    GID_TYPE_ROCE_V2 = 2, LINK_LAYER_ETHERNET = 2, PORT_ACTIVE = 4,
    QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3, QPT_RC = 2,
    QP_STATE = 1, QP_ACCESS_FLAGS = 1 << 3, QP_PKEY_INDEX = 1 << 4, QP_PORT = 1 << 5,
    QP_AV = 1 << 7, QP_PATH_MTU = 1 << 8, QP_TIMEOUT = 1 << 9, QP_RETRY_CNT = 1 << 10,
    QP_RNR_RETRY = 1 << 11, QP_RQ_PSN = 1 << 12, QP_MAX_QP_RD_ATOMIC = 1 << 13,
    QP_MIN_RNR_TIMER = 1 << 15, QP_SQ_PSN = 1 << 16, QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    QP_DEST_QPN = 1 << 20,
    WC_SUCCESS = 0, WC_LOC_PROT_ERR = 4, WC_WR_FLUSH_ERR = 5, WC_REM_ACCESS_ERR = 10,
    WR_RDMA_WRITE = 0, WR_SEND = 2, WR_RDMA_READ = 4,
}

/// The start of `struct ibv_context`. The data path is inline functions that call through it.
#[repr(C)]
pub struct Context {
    _device_and_ops: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int,
    _ops: [usize; 13],
    pub post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
}

/// The start of `struct ibv_pd`.
#[repr(C)]
pub struct Pd {
    pub context: *mut Context,
}

/// The start of `struct ibv_qp`.
#[repr(C)]
pub struct Qp {
    _pointers: [usize; 6],
    _handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct PortAttr {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: u32,
    _counters: [u16; 9],
    pub lid: u16,
    _link: [u8; 10],
    pub link_layer: u8,
    _flags: [u8; 5],
    /// Newer releases have more fields.
    _room: [u32; 8],
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct GidEntry {
    pub gid: [u8; 16],
    pub gid_index: u32,
    _port_num: u32,
    pub gid_type: u32,
    _ndev_ifindex: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct QpInitAttr {
    pub qp_context: Opaque,
    pub send_cq: Opaque,
    pub recv_cq: Opaque,
    pub srq: Opaque,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct AhAttr {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub _traffic_class: u16,
    pub dlid: u16,
    pub _rates: [u8; 3],
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub _qkey_and_psns: [u32; 4],
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: [u32; 5],
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub _pkeys_and_draining: [u8; 6],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub _alternates: [u8; 2],
    pub rate_limit: u32,
}

#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: Opaque,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub _other_opcodes: [u64; 9],
}

#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: Opaque,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    _opcode_and_vendor_err: [u32; 2],
    pub byte_len: u32,
    _source: [u32; 6],
}

/// Each field is the function of that name with `ibv_` before it.
pub struct Library {
    pub query_port: unsafe extern "C" fn(*mut Context, u8, *mut PortAttr) -> c_int,
    pub query_gid_ex:
        unsafe extern "C" fn(*mut Context, u32, u32, *mut GidEntry, u32, usize) -> c_int,
    pub create_cq: unsafe extern "C" fn(*mut Context, c_int, Opaque, Opaque, c_int) -> Opaque,
    pub destroy_cq: unsafe extern "C" fn(Opaque) -> c_int,
    pub create_qp: unsafe extern "C" fn(Opaque, *mut QpInitAttr) -> *mut Qp,
    pub modify_qp: unsafe extern "C" fn(*mut Qp, *mut QpAttr, c_int) -> c_int,
    pub destroy_qp: unsafe extern "C" fn(*mut Qp) -> c_int,
}

impl Library {
    pub fn load() -> Result<Self, libloading::Error> {
        // SAFETY: each field has the type that the header declares, and the library stays loaded.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new("libibverbs.so.1")?);
            Ok(Self {
                query_port: *library.get(b"ibv_query_port\0")?,
                query_gid_ex: *library.get(b"_ibv_query_gid_ex\0")?,
                create_cq: *library.get(b"ibv_create_cq\0")?,
                destroy_cq: *library.get(b"ibv_destroy_cq\0")?,
                create_qp: *library.get(b"ibv_create_qp\0")?,
                modify_qp: *library.get(b"ibv_modify_qp\0")?,
                destroy_qp: *library.get(b"ibv_destroy_qp\0")?,
            })
        }
    }
}

/// For a call that returns 0 or an `errno` value.
pub fn check(call: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(failure(call, io::Error::from_raw_os_error(status))) }
}

/// For a call that returns null and sets `errno`.
pub fn non_null<T>(call: &str, result: *mut T) -> io::Result<*mut T> {
    if result.is_null() { Err(failure(call, io::Error::last_os_error())) } else { Ok(result) }
}

fn failure(call: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call} failed: {error}"))
}
