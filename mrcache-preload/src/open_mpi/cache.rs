//! What Open MPI expects of a cache, in terms of ours.

use super::abi::{FLAG_ACCELERATOR_MEM, FLAG_CACHE_BYPASS, FLAG_PERSIST};
use mrcache::{Access, AcquireOptions, Cache, Config, Error, Handle, Registrar, classify};
use mrcache_report::{self as report, State, Status};

const ALL_RIGHTS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// Opens a cache with the user's options. If they cannot be had, the job runs on uncached.
pub(super) fn open<R: Registrar>(
    registrar: impl Fn() -> R,
    leaves_pinned: bool,
) -> Result<Cache<R>, Error> {
    let open = |config: Config| {
        // Some transports' callbacks are not thread-safe, so no thread of ours may call them.
        let config = config.with_background(false);
        Cache::new(registrar(), if leaves_pinned { config } else { config.with_max_entries(0) })
    };
    if !leaves_pinned {
        report::note_advice("unset mpi_leave_pinned, so that registrations are kept");
    }
    Config::from_env().and_then(open).or_else(|why| {
        let status = Status::new(State::Off, format_args!("nothing is cached: {why}"));
        report::note_peer("settings", "", move || status.clone());
        open(Config::default().with_monitors("none")?)
    })
}

/// Serves `rcache_register`. The flags keep entries apart, because a transport may act on them.
pub(super) fn acquire<R: Registrar>(
    cache: &Cache<R>,
    addr: usize,
    len: usize,
    flags: u32,
    rights: Access,
) -> Result<Handle<R>, Error> {
    let options = AcquireOptions::new().tag(flags.into());
    // Open MPI may know an accelerator that no monitor of ours does.
    let is_unknown = flags & FLAG_ACCELERATOR_MEM != 0 && classify(addr)?.device.is_none();
    if is_unknown || flags & (FLAG_CACHE_BYPASS | FLAG_PERSIST) != 0 {
        return cache.acquire_with(addr, len, rights, options.uncached());
    }
    // Our cache hands out no more remote rights than are asked for. Open MPI counts on a window's
    // registration, which has them all, to serve the messages that are sent from the window.
    for rights in [rights, ALL_RIGHTS] {
        if let Some(handle) = cache.find(addr, len, rights, options)? {
            return Ok(handle);
        }
    }
    cache.acquire_with(addr, len, rights, options)
}
