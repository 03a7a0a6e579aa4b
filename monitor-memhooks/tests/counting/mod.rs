//! A cache whose registrar only counts.

use mrcache::{Access, AddrRange, Cache, Config, Registrar, RegistrarError, Request};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// A key is the registration's serial number.
pub struct Counting(AtomicUsize);

impl Registrar for Counting {
    type Key = usize;

    fn register(&self, _: &Request) -> Result<usize, RegistrarError> {
        Ok(self.0.fetch_add(1, SeqCst))
    }

    fn deregister(&self, _: usize) -> Result<(), RegistrarError> {
        Ok(())
    }
}

pub fn open(options: &str) -> Cache<Counting> {
    let config = Config::from_env().unwrap().with_options(options).unwrap();
    Cache::new(Counting(0.into()), config).unwrap()
}

pub fn key(cache: &Cache<Counting>, range: AddrRange) -> usize {
    *cache.acquire_addr(range.start(), range.len(), Access::LOCAL_WRITE).unwrap().key()
}
