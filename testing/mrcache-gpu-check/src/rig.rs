//! What a scenario works with: a driver, and a cache whose every answer is checked against it.

use crate::gpu::Gpu;
use crate::recorder::Recorder;
use crate::standin::StandIn;
use crate::vendor::Vendor;
use anyhow::{Context, Result, bail, ensure};
use mrcache::{
    Access, AcquireOptions, AddrRange, Cache, Capabilities, Config, Error, ErrorKind,
    UncachedReason,
};
use std::ops::Deref;
use std::time::{Duration, Instant};
use std::{fmt, thread};

pub const MIB: usize = 1 << 20;
/// The size of which a mapping is a multiple.
pub const GRANULE: usize = 2 * MIB;
/// A size that drivers give pages of its own.
pub const LARGE: usize = 4 * MIB;
/// A size of which drivers put several on one page.
pub const SMALL: usize = 512;
/// A size that takes a GPU far longer to copy than a call takes.
pub const LONG_COPY: usize = 64 * MIB;
pub const ACCESS: Access = Access::LOCAL_WRITE;

/// A handle that may be dropped unread: often the point of a request is the entry that it leaves.
pub struct Handle(mrcache::Handle<Recorder>);

impl Deref for Handle {
    type Target = mrcache::Handle<Recorder>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// The error of a scenario that cannot run here.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

pub fn skip<T>(why: impl fmt::Display) -> Result<T> {
    Err(Skip(why.to_string()).into())
}

pub struct Rig {
    pub vendor: Vendor,
    pub cache: Cache<Recorder>,
}

impl Rig {
    /// Opens a cache, and leaves the driver alone.
    pub fn without_driver(vendor: Vendor, options: &str) -> Result<Self> {
        Self::open(vendor, options, Capabilities::new())
    }

    /// With a driver, no background thread, and a registrar that declares something.
    pub fn declaring(vendor: Vendor, options: &str, declared: Capabilities) -> Result<Self> {
        let gpu = Gpu::open(vendor)?;
        Ok(Self::open(vendor, &format!("background=off,{options}"), declared)?.with(gpu))
    }

    fn open(vendor: Vendor, options: &str, declared: Capabilities) -> Result<Self> {
        let config = Config::from_env()?.with_options("max_bytes=inf")?.with_options(options)?;
        Ok(Self { vendor, cache: Cache::new(Recorder::declaring(declared), config)? })
    }

    pub fn new(vendor: Vendor, options: &str) -> Result<Self> {
        let gpu = Gpu::open(vendor)?;
        Ok(Self::without_driver(vendor, options)?.with(gpu))
    }

    pub fn with(self, gpu: Gpu) -> Self {
        self.cache.registrar().gpu.get_or_init(|| Box::leak(Box::new(gpu)));
        self
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.cache.registrar().gpu.get().expect("the driver is initialised")
    }

    pub fn standin(&self) -> Result<StandIn> {
        StandIn::of(self.gpu().library()).map_or_else(|| skip("needs a stand-in driver"), Ok)
    }

    pub fn try_acquire(&self, addr: usize, len: usize) -> Result<Handle, Error> {
        self.cache.acquire_addr(addr, len, ACCESS).map(Handle)
    }

    /// Acquires device memory, and checks that the registration is of the present allocation.
    pub fn acquire(&self, addr: usize, len: usize) -> Result<Handle> {
        let handle = self.try_acquire(addr, len)?;
        let (kind, range) = (handle.location().kind, handle.range());
        ensure!(kind == self.vendor.kind(), "device memory was registered as {kind} memory");
        ensure!(range.contains(AddrRange::saturating(addr, len)), "{range} is too short");
        let (then, now) = (handle.key().id, self.gpu().buffer_id(range.start())?);
        ensure!(then == Some(now), "STALE: registered for buffer {then:?}, which is now {now}");
        Ok(handle)
    }

    /// As [`Self::acquire`], and checks that a second request is a hit.
    pub fn cached(&self, addr: usize, len: usize) -> Result<Handle> {
        let first = self.acquire(addr, len)?;
        same(first, &self.acquire(addr, len)?)
    }

    /// A new allocation with an idle entry, and the serial number of that.
    pub fn alloc_cached(&self, len: usize) -> Result<(usize, u64)> {
        let addr = self.gpu().alloc(len)?;
        Ok((addr, self.cached(addr, len)?.key().serial))
    }

    /// Allocates until the driver hands out `addr` again.
    pub fn alloc_at(&self, addr: usize, len: usize) -> Result<()> {
        for _ in 0..32 {
            if self.gpu().alloc(len)? == addr {
                return Ok(());
            }
        }
        skip("the driver did not hand the address out again")
    }

    /// Checks that the memory is served uncached, for a reason that has `words` in it.
    pub fn expect_uncached(&self, addr: usize, len: usize, words: &str) -> Result<()> {
        let handle = self.acquire(addr, len)?;
        let why = handle.uncached().context("it was cached")?;
        ensure!(why.reason() == UncachedReason::Unwatchable, "the reason is {why:?}");
        ensure!(why.detail().contains(words), "the reason is: {why}");
        let serial = handle.key().serial;
        drop(handle);
        ensure!(!self.is_live(serial), "the registration outlived its handle");
        Ok(())
    }

    /// Checks that a new host buffer misses once, and is then cached. A vendor's large libraries
    /// are first searched for system calls, which this waits for.
    pub fn expect_host_caching(&self) -> Result<Handle> {
        let buffer = Vec::leak(vec![1u8; MIB]).as_ptr() as usize;
        let deadline = Instant::now() + Duration::from_secs(20);
        let mut first = self.try_acquire(buffer, MIB)?;
        while first.uncached().is_some_and(|why| why.detail().contains("still being searched"))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(10));
            first = self.try_acquire(buffer, MIB)?;
        }
        ensure!(first.location().kind.is_host(), "host memory is {:?}", first.location());
        same(first, &self.try_acquire(buffer, MIB)?)
    }

    /// The error for a request that says that `addr` is on this vendor's device.
    pub fn device_error(&self, addr: usize) -> Result<String> {
        let options = AcquireOptions::new().kind(self.vendor.kind());
        match self.cache.acquire_with(addr, SMALL, ACCESS, options) {
            Err(error) if error.kind() == ErrorKind::Device => Ok(error.to_string()),
            Err(error) => Err(error.into()),
            Ok(_) => bail!("a request for device memory was served"),
        }
    }

    pub fn is_live(&self, serial: u64) -> bool {
        self.cache.registrar().live().contains(&serial)
    }

    /// Waits, without calling the cache, for a registration to end.
    pub fn await_unpin(&self, serial: u64) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(20);
        while self.is_live(serial) {
            ensure!(Instant::now() < deadline, "freed memory stays registered");
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

/// Checks that the second handle was a hit on the first's entry.
pub fn same(first: Handle, second: &Handle) -> Result<Handle> {
    if let Some(why) = first.uncached() {
        bail!("served uncached: {why}");
    }
    ensure!(first.key().serial == second.key().serial, "a repeated request was not a hit");
    Ok(first)
}
