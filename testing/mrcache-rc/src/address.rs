//! Where a queue pair can be reached.

use crate::sys::{self, Context, GidEntry, Library, PortAttr};
use std::io;
use std::net::Ipv6Addr;

/// What a peer needs to connect. Send it by any other means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub(crate) gid: [u8; 16],
    pub(crate) qp_num: u32,
    pub(crate) lid: u16,
    pub(crate) mtu: u16,
}

impl Address {
    /// The size on the wire.
    pub const LEN: usize = 24;

    /// The same on machines of either byte order.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let rest = u64::from(self.qp_num) << 32 | u64::from(self.lid) << 16 | u64::from(self.mtu);
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(&self.gid);
        bytes[16..].copy_from_slice(&rest.to_be_bytes());
        bytes
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let [gid @ .., q0, q1, q2, q3, l0, l1, m0, m1] = bytes;
        Self {
            gid,
            qp_num: u32::from_be_bytes([q0, q1, q2, q3]),
            lid: u16::from_be_bytes([l0, l1]),
            mtu: u16::from_be_bytes([m0, m1]),
        }
    }
}

/// A device's first active port.
pub(crate) struct Port {
    pub number: u8,
    pub attr: PortAttr,
    /// On Ethernet, the address to use. InfiniBand goes by LID.
    pub gid: Option<GidEntry>,
}

impl Port {
    /// # Safety
    ///
    /// `context` is open.
    pub unsafe fn find(library: &Library, context: *mut Context) -> io::Result<Self> {
        for number in 1..=u8::MAX {
            let mut attr = PortAttr::default();
            // SAFETY: the context is open, and `attr` is large enough.
            if unsafe { (library.query_port)(context, number, &mut attr) } != 0 {
                break;
            }
            if attr.state != sys::PORT_ACTIVE {
                continue;
            }
            if u32::from(attr.link_layer) != sys::LINK_LAYER_ETHERNET {
                return Ok(Self { number, attr, gid: None });
            }
            let gids = (0..attr.gid_tbl_len.min(256)).filter_map(|index| {
                let (mut entry, size) = (GidEntry::default(), size_of::<GidEntry>());
                // SAFETY: the context is open, and `entry` has the size that we state.
                let status = unsafe {
                    (library.query_gid_ex)(context, number.into(), index, &mut entry, 0, size)
                };
                (status == 0).then_some(entry)
            });
            // The one most likely to be routed: RoCE v2, then IPv4, then not link-local.
            let gid = gids.min_by_key(|entry| {
                let ip = Ipv6Addr::from(entry.gid);
                let is_v2 = entry.gid_type == sys::GID_TYPE_ROCE_V2;
                (!is_v2, ip.to_ipv4_mapped().is_none(), ip.is_unicast_link_local())
            });
            if gid.is_some() {
                return Ok(Self { number, attr, gid });
            }
        }
        Err(io::Error::other("the RDMA device has no active port with an address"))
    }
}
