//! A registrar that pins nothing and remembers everything.
#![allow(dead_code, reason = "each test program uses a part")]

use mrcache::{AddrRange, Cache, Capabilities, Config, Registrar, RegistrarError, Request};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

type Hook = Arc<dyn Fn(&Request) -> Result<(), RegistrarError> + Send + Sync>;

#[derive(Default)]
pub struct Record {
    pub live: BTreeMap<u64, Request>,
    pub made: u64,
    pub bytes_ever: usize,
    pub retired: Vec<u64>,
    /// Calls that broke the trait's rules. The cache would swallow a panic.
    pub faults: Vec<String>,
    pub slots: Option<usize>,
    pub dropped: bool,
    pub declared: Capabilities,
    before_register: Option<Hook>,
    before_deregister: Option<Hook>,
}

#[derive(Clone, Default)]
pub struct Probe(Arc<Mutex<Record>>);

pub struct Recorder(Probe);

impl Probe {
    pub fn get(&self) -> MutexGuard<'_, Record> {
        let record = self.0.lock().unwrap();
        assert_eq!(record.faults, [""; 0]);
        record
    }

    pub fn recorder(&self) -> Recorder {
        Recorder(self.clone())
    }

    pub fn live(&self) -> usize {
        self.get().live.len()
    }

    pub fn is_live(&self, key: u64) -> bool {
        self.get().live.contains_key(&key)
    }

    pub fn live_bytes(&self) -> usize {
        self.get().live.values().map(|request| request.range().len()).sum()
    }

    pub fn on_register(
        &self,
        hook: impl Fn(&Request) -> Result<(), RegistrarError> + Send + Sync + 'static,
    ) {
        self.get().before_register = Some(Arc::new(hook));
    }

    pub fn on_deregister(
        &self,
        hook: impl Fn(&Request) -> Result<(), RegistrarError> + Send + Sync + 'static,
    ) {
        self.get().before_deregister = Some(Arc::new(hook));
    }
}

impl Registrar for Recorder {
    type Key = u64;

    fn register(&self, request: &Request) -> Result<u64, RegistrarError> {
        let hook = self.0.get().before_register.clone();
        hook.map_or(Ok(()), |hook| hook(request))?;
        let mut record = self.0.get();
        if record.slots.is_some_and(|slots| record.live.len() >= slots) {
            return Err(RegistrarError::new(libc::ENOSPC, "no slot is free"));
        }
        record.made += 1;
        record.bytes_ever += request.range().len();
        let key = record.made;
        record.live.insert(key, *request);
        Ok(key)
    }

    fn deregister(&self, key: u64) -> Result<(), RegistrarError> {
        let record = self.0.get();
        let call = record.before_deregister.clone().zip(record.live.get(&key).copied());
        drop(record);
        let result = call.map_or(Ok(()), |(hook, request)| hook(&request));
        let mut record = self.0.get();
        if record.live.remove(&key).is_none() {
            record.faults.push(format!("{key} was deregistered twice"));
        }
        result
    }

    fn capabilities(&self) -> Capabilities {
        self.0.get().declared
    }

    fn retired(&self, key: &u64, _request: &Request) {
        let mut record = self.0.get();
        if !record.live.contains_key(key) {
            record.faults.push(format!("{key} was retired after its end"));
        }
        record.retired.push(*key);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().dropped = true;
    }
}

/// Unless `options` say otherwise, nothing is hooked and nothing bounds the bytes.
pub fn open(options: &str) -> (Cache<Recorder>, Probe) {
    open_declaring(Capabilities::new(), options)
}

pub fn open_declaring(declared: Capabilities, options: &str) -> (Cache<Recorder>, Probe) {
    let config =
        Config::default().with_options(&format!("monitors=manual,max_bytes=inf,{options}"));
    let probe = Probe::default();
    probe.get().declared = declared;
    (Cache::new(probe.recorder(), config.unwrap()).unwrap(), probe)
}

/// The address of a page in an area that no test maps. The recorder does not mind.
pub fn page(index: usize) -> usize {
    (1 << 36) + index * testkit::page_size()
}

pub fn pages(first: usize, count: usize) -> AddrRange {
    AddrRange::new(page(first), count * testkit::page_size()).unwrap()
}

pub fn take(cache: &Cache<Recorder>, range: AddrRange) -> mrcache::Handle<Recorder> {
    cache.acquire_addr(range.start(), range.len(), mrcache::Access::LOCAL_WRITE).unwrap()
}

/// The key that serves `range`. The handle is dropped.
pub fn key(cache: &Cache<Recorder>, range: AddrRange) -> u64 {
    *take(cache, range).key()
}
