//! Finding out, by trying each thing.

use mrcache::monitor::{BlindSpot, Monitor, Role, Unheard, page_size};
use mrcache::{Access, AddrRange, Cache, Config, Registrar, RegistrarError, Request};
use mrcache_peers::Patcher;
use uring_reg::Uring;
use verbs_reg::{Domain, Verbs};

/// Whether a monitor or a registrar works.
pub struct Finding {
    pub name: &'static str,
    /// The RDMA device that was tried.
    pub device: Option<String>,
    pub works: bool,
    /// Why it does not work, or what limits it.
    pub detail: Option<String>,
}

impl Finding {
    fn new(name: &'static str, outcome: Result<Option<String>, String>) -> Self {
        Self { name, device: None, works: outcome.is_ok(), detail: outcome.unwrap_or_else(Some) }
    }
}

/// A cache that opened with the settings.
pub struct Opened {
    pub monitors: Vec<&'static str>,
    /// What the first of them cannot hear in this process.
    pub blind_spot: Option<&'static str>,
    /// Why a page of the heap was not cached.
    pub uncached: Option<String>,
}

pub struct Report {
    pub monitors: Vec<Finding>,
    pub registrars: Vec<Finding>,
    pub patchers: Result<Vec<Patcher>, String>,
    pub lock_limit: Option<usize>,
    pub config: Config,
    pub cache: Result<Opened, String>,
}

impl Report {
    pub fn gather(config: Config) -> Self {
        let heap = vec![1_u8; 2 * page_size()];
        let page = (heap.as_ptr() as usize).next_multiple_of(page_size());
        let page = AddrRange::saturating(page, page_size());
        Self {
            config: config.clone(),
            // These two come before the monitors, to find the process as a program would.
            patchers: mrcache_peers::patchers().map_err(|error| error.to_string()),
            cache: open(config, page).map_err(|error| error.to_string()),
            monitors: mrcache::available_monitors().map(|it| try_monitor(it, page)).collect(),
            registrars: [try_uring(page)].into_iter().chain(try_verbs(page)).collect(),
            lock_limit: mrcache::lock_limit(),
        }
    }
}

/// Pins nothing, so that a cache can be tried where no registrar works.
struct NoPins;

impl Registrar for NoPins {
    type Key = ();

    fn register(&self, _: &Request) -> Result<(), RegistrarError> {
        Ok(())
    }

    fn deregister(&self, (): ()) -> Result<(), RegistrarError> {
        Ok(())
    }
}

fn open(config: Config, page: AddrRange) -> Result<Opened, mrcache::Error> {
    let cache = Cache::new(NoPins, config)?;
    let first =
        || mrcache::available_monitors().find(|it| cache.monitors().next() == Some(it.name()));
    let blind_spot = || first().and_then(Monitor::blind_spot);
    let request = || cache.acquire_addr(page.start(), page.len(), Access::LOCAL_WRITE);
    let is_unread = || blind_spot().is_some_and(|it| it.unheard() == Unheard::NotKnownYet);
    // A request sets the search of the process's code going, which may have gigabytes to read.
    for _ in (0..6000).take_while(|_| is_unread()) {
        drop(request()?);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Ok(Opened {
        uncached: request()?.uncached().map(|why| why.to_string()),
        monitors: cache.monitors().collect(),
        blind_spot: blind_spot().map(BlindSpot::reason),
    })
}

fn try_monitor(monitor: &dyn Monitor, page: AddrRange) -> Finding {
    let outcome = monitor.start().map_err(|why| why.to_string()).and_then(|()| {
        if monitor.as_device().is_some() {
            return Ok(None);
        }
        monitor.watch(page, Role::Backup).map_err(|why| why.to_string())?;
        Ok(monitor.watch(page, Role::Sole).err().map(|why| why.to_string()))
    });
    Finding::new(monitor.name(), outcome)
}

fn try_uring(page: AddrRange) -> Finding {
    let uring = Uring::new().map_err(|why| why.to_string());
    Finding::new("uring", uring.and_then(|uring| pin(uring, page)))
}

fn try_verbs(page: AddrRange) -> Vec<Finding> {
    let try_device = |name: String| {
        let domain = Domain::open(&name).map_err(|why| why.to_string());
        let outcome = domain.and_then(|domain| pin(Verbs::new(domain), page));
        Finding { device: Some(name), ..Finding::new("verbs", outcome) }
    };
    match verbs_reg::device_names() {
        Err(why) => vec![Finding::new("verbs", Err(why.to_string()))],
        Ok(names) => names.into_iter().map(try_device).collect(),
    }
}

/// Goes through a cache, which turns a bare `errno` into advice.
fn pin(registrar: impl Registrar, page: AddrRange) -> Result<Option<String>, String> {
    let pinned = Config::default()
        .with_options("monitors=none,background=off")
        .and_then(|config| Cache::new(registrar, config))
        .and_then(|cache| cache.acquire_addr(page.start(), page.len(), Access::LOCAL_WRITE))
        .and_then(|handle| handle.revoke());
    pinned.map(|()| None).map_err(|error| error.to_string())
}
