//! Finding out why a NIC refused a registration.
//!
//! The `errno` does not say. A NIC that has run out of registrations answers `ENOMEM` or `EAGAIN`
//! (mlx5, EFA, irdma), `EIO` (bnxt_re), or `EINVAL` or `EBUSY` (rxe), and each of these has other
//! meanings too. So we look at what the process has pinned, and ask the NIC for a page that is
//! known to be good.

use crate::pages::has_hole;
use crate::routes::Refused;
use crate::{Domain, Region, rights};
use libc::{EAGAIN, EBUSY, EFAULT, EINVAL, EIO, ENOMEM, ENOSPC, EOPNOTSUPP};
use mrcache::monitor::page_size;
use mrcache::{Access, AddrRange, Request, lock_limit};
use mrcache_process::{Pages, size_in_file};

/// Why a registration failed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    /// The NIC, or the GPU's window on the bus, has no room.
    Full,
    /// Part of the host range is not mapped.
    Unmapped,
    /// The NIC never grants these rights.
    Lacks(Access),
    /// The NIC has room now. Either the request is bad, or another thread has just made the room.
    Doubtful,
    /// The `errno` tells the cause. `ENOMEM` then means `RLIMIT_MEMLOCK`.
    Other,
}

impl Cause {
    pub(crate) fn of(refused: &Refused<'_>, domain: &Domain, request: &Request) -> Self {
        let (dma_buf, address) = (refused.dma_buf_errno(), refused.address_errno());
        let answered = |errno| dma_buf == Some(errno) || address == errno;
        if matches!(dma_buf, Some(ENOMEM | EAGAIN | ENOSPC)) {
            return Self::Full;
        }
        if answered(EOPNOTSUPP) || answered(EINVAL) {
            let lacking = lacking_rights(domain, request.access());
            if lacking.is_remote() {
                return Self::Lacks(lacking);
            }
        }
        if answered(EINVAL) || answered(EIO) || answered(EBUSY) {
            match try_good_page(domain, Access::LOCAL_READ) {
                Some(Err(errno)) if answered(errno) => return Self::Full,
                Some(Ok(())) if matches!(address, EINVAL | EIO | EBUSY | EFAULT) => {
                    return Self::Doubtful;
                }
                _ => {}
            }
        }
        match address {
            // The kernel checks the limit before the pages, and `ibv_fork_init` adds an `madvise`
            // that answers a hole with `ENOMEM`. No eviction would help such a request.
            ENOMEM if request.location().kind.is_host() && has_hole(request.range()) => {
                Self::Unmapped
            }
            ENOMEM if !exceeds_lock_limit(request.range()) => Self::Full,
            EAGAIN => Self::Full,
            _ => Self::Other,
        }
    }
}

/// Those of the remote rights in `access` with which even a good page is refused.
fn lacking_rights(domain: &Domain, access: Access) -> Access {
    let is_lacking = |right: &Access| {
        access.contains(*right)
            && matches!(try_good_page(domain, *right), Some(Err(EOPNOTSUPP | EINVAL)))
            && try_good_page(domain, Access::LOCAL_READ) == Some(Ok(()))
            // A NIC that was merely full a moment ago takes the right now.
            && matches!(try_good_page(domain, *right), Some(Err(EOPNOTSUPP | EINVAL)))
    };
    [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]
        .into_iter()
        .filter(is_lacking)
        .fold(Access::LOCAL_READ, |all, right| all | right)
}

/// Registers an empty page and lets it go. Gives the `errno`, or `None` if there is no such page.
fn try_good_page(domain: &Domain, access: Access) -> Option<Result<(), i32>> {
    // It belongs to nobody else, so a key for it exposes nothing.
    let page = Pages::new(page_size()).ok()?;
    let region = Region::register(domain, page.range(), rights::flags(access));
    // Nothing has used the region, so nothing can keep it from going.
    let tried = region.map(|region| drop(region.deregister(domain)));
    Some(tried.map_err(|error| error.raw_os_error().unwrap_or(EIO)))
}

/// Repeats the kernel's own sum. Without `/proc`, a finite limit gets the blame.
fn exceeds_lock_limit(range: AddrRange) -> bool {
    let pinned = || size_in_file(c"/proc/self/status", "VmPin:");
    lock_limit().is_some_and(|limit| {
        pinned().is_none_or(|pinned| pinned.saturating_add(range.to_pages().len()) > limit)
    })
}
