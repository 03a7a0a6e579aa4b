//! The registrar of the tests that need no real pins. It is not in `testkit`, which the crates
//! below the cache use too.

use mrcache::{Access, AddrRange, Cache, Config, Registrar, RegistrarError, Request};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Pins nothing and allocates nothing. A key is the registration's serial number, from 0.
#[derive(Default)]
pub struct Numbering(AtomicUsize);

impl Registrar for Numbering {
    type Key = usize;

    fn register(&self, _: &Request) -> Result<usize, RegistrarError> {
        Ok(self.0.fetch_add(1, SeqCst))
    }

    fn deregister(&self, _: usize) -> Result<(), RegistrarError> {
        Ok(())
    }
}

/// Opens a cache with the environment's settings, and then `options`.
pub fn open(options: &str) -> Cache<Numbering> {
    let config = Config::from_env().unwrap().with_options(options).unwrap();
    Cache::new(Numbering::default(), config).unwrap()
}

/// The key that serves `range`. The handle is dropped.
pub fn key(cache: &Cache<Numbering>, range: AddrRange) -> usize {
    *cache.acquire_addr(range.start(), range.len(), Access::LOCAL_WRITE).unwrap().key()
}
