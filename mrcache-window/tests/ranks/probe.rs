//! A registrar that numbers its keys, keeps a list of them, and fails on demand.

use mrcache::{AddrRange, Cache, Config, Registrar, RegistrarError, Request};
use mrcache_window::Windows;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use uring_reg::{FixedBuffer, Uring};

type Action = Box<dyn FnOnce() -> Result<(), RegistrarError> + Send>;

/// Something to do, once, at a certain step.
#[derive(Default)]
pub struct Trap(Mutex<Option<Action>>);

impl Trap {
    pub fn set(&self, action: impl FnOnce() -> Result<(), RegistrarError> + Send + 'static) {
        *self.0.lock().unwrap() = Some(Box::new(action));
    }

    pub fn set_error(&self) {
        self.set(|| Err(RegistrarError::new(libc::EIO, "injected")));
    }

    pub fn set_panic(&self) {
        self.set(|| std::panic::resume_unwind(Box::new("injected")));
    }

    fn spring(&self) -> Result<(), RegistrarError> {
        let action = self.0.lock().unwrap().take();
        action.map_or(Ok(()), |action| action())
    }
}

#[derive(Default)]
pub struct Probe {
    ring: Option<Uring>,
    pub next_key: AtomicU64,
    pub live: Mutex<BTreeMap<u64, AddrRange>>,
    /// The length of `live`, where peers can read it.
    pub count: AtomicU64,
    pub before_register: Trap,
    pub in_key_function: Arc<Trap>,
    pub after_deregister: Trap,
}

impl Probe {
    pub fn windows(real_pins: bool) -> Windows<Self> {
        let probe =
            Self { ring: real_pins.then(|| Uring::with_slots(64).unwrap()), ..Self::default() };
        let trap = Arc::clone(&probe.in_key_function);
        let cache = Cache::new(probe, Config::from_env().unwrap()).unwrap();
        Windows::new(cache, move |key| trap.spring().map(|()| key.0).unwrap()).unwrap()
    }

    /// What `key` exposes, if it is still registered.
    pub fn range_of(&self, key: u64) -> Option<AddrRange> {
        self.live.lock().unwrap().get(&key).copied()
    }

    pub fn newest(&self) -> AddrRange {
        *self.live.lock().unwrap().last_key_value().unwrap().1
    }
}

impl Registrar for Probe {
    type Key = (u64, Option<FixedBuffer>);

    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError> {
        self.before_register.spring()?;
        let pin = self.ring.as_ref().map(|ring| ring.register(request)).transpose()?;
        let key = self.next_key.fetch_add(1, SeqCst);
        self.live.lock().unwrap().insert(key, request.range());
        self.count.fetch_add(1, SeqCst);
        Ok((key, pin))
    }

    fn deregister(&self, (key, pin): Self::Key) -> Result<(), RegistrarError> {
        self.ring.as_ref().zip(pin).map(|(ring, pin)| ring.deregister(pin)).transpose()?;
        self.live.lock().unwrap().remove(&key).expect("a key is deregistered once");
        self.count.fetch_sub(1, SeqCst);
        self.after_deregister.spring()
    }
}
