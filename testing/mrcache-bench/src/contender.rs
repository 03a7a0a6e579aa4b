//! The cache under test: none, the Rust crate, or a library built from `contenders`.

use crate::library::Library;
use crate::{ENTRY, time};
use anyhow::{Result, bail, ensure};
use mrcache::{Access, Cache, Config, Registrar, RegistrarError, Request};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use testkit::{Pages, page_size};

/// A registrar that only counts. One thread misses at a time.
#[derive(Default)]
pub struct Counting(AtomicUsize);

impl Registrar for Counting {
    type Key = usize;

    fn register(&self, _: &Request) -> Result<usize, RegistrarError> {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
        Ok(1)
    }

    fn deregister(&self, _: usize) -> Result<(), RegistrarError> {
        Ok(())
    }
}

pub fn counting_cache(options: &str, max_entries: usize) -> Result<Cache<Counting>> {
    let config = Config::default().with_options(options)?.with_max_bytes(usize::MAX);
    Ok(Cache::new(Counting::default(), config.with_max_entries(max_entries))?)
}

enum Kind {
    /// No cache: what is left is the system calls, or the clock.
    Bare,
    Rust(Box<Cache<Counting>>),
    Library(Library),
}

pub struct Contender {
    kind: Kind,
    /// The nanoseconds that loading and opening took.
    pub start_up: f64,
}

impl Contender {
    pub fn open(name: &str, options: &str, max_entries: usize) -> Result<Self> {
        let mut kind = Kind::Bare;
        let start_up = time(1, || {
            match name {
                "bare" => {}
                "rust" => kind = Kind::Rust(counting_cache(options, max_entries)?.into()),
                path => kind = Kind::Library(Library::open(path, options, max_entries)?),
            }
            Ok(())
        })?;
        Ok(Self { kind, start_up })
    }

    /// The cache, if it is the Rust crate's.
    pub fn cache(&self) -> Option<&Cache<Counting>> {
        if let Kind::Rust(cache) = &self.kind { Some(cache) } else { None }
    }

    /// For the workloads that run only through C.
    pub fn library(&self) -> Result<&Library> {
        let Kind::Library(library) = &self.kind else { bail!("this workload needs a library") };
        Ok(library)
    }

    /// Acquires, reads the key of, and releases `len` bytes at each address.
    pub fn use_all(&self, addresses: &[usize], len: usize) -> Result<()> {
        let mut sum = 0;
        match &self.kind {
            Kind::Bare => return Ok(()),
            Kind::Rust(cache) => {
                for &addr in addresses {
                    sum += *cache.acquire_addr(addr, len, Access::LOCAL_WRITE)?.key();
                }
            }
            Kind::Library(library) => sum = library.use_all(addresses, len),
        }
        ensure!(sum == addresses.len(), "a request failed");
        Ok(())
    }

    /// Runs `body`, and fails unless it missed exactly as often as it should have.
    pub fn expect_misses<T>(&self, expected: usize, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let count = || match &self.kind {
            Kind::Bare => None,
            Kind::Rust(cache) => Some(cache.registrar().0.load(Relaxed)),
            Kind::Library(library) => Some(library.registrations()),
        };
        let (before, result) = (count(), body()?);
        let misses = count().zip(before).map_or(expected, |(after, before)| after - before);
        ensure!(misses == expected, "{misses} misses instead of {expected}");
        Ok(result)
    }

    /// Maps and caches `count` entries, back to back.
    pub fn fill(&self, count: usize) -> Result<Pages> {
        let (memory, entries) = entries(count);
        self.expect_misses(count, || self.use_all(&entries, ENTRY))?;
        Ok(memory)
    }
}

/// Room for `count` entries, and their addresses. Both caches are quicker on entries that are
/// aligned to their size, so that is not left to chance.
pub fn entries(count: usize) -> (Pages, Vec<usize>) {
    let memory = Pages::new((count + 1) * ENTRY / page_size());
    let addresses = (first_entry(&memory)..).step_by(ENTRY).take(count).collect();
    (memory, addresses)
}

pub fn first_entry(memory: &Pages) -> usize {
    memory.addr.next_multiple_of(ENTRY)
}
