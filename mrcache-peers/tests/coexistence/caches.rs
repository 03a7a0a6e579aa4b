//! Our cache and a peer's, each on real pins, behind one question: what is seen at this address?

use crate::ways::PAGE;
use conformance::{Judge, UringJudge};
use libloading::Library;
use mrcache::{Access, AddrRange, Cache, Config, Registrar, Request};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use uring_reg::{FixedBuffer, Uring};

/// `struct sight`.
#[repr(C)]
pub struct Sight {
    /// Stays the same for as long as requests hit.
    registration: u64,
    word: u64,
}

pub trait Looks: Sync {
    fn look(&self, addr: usize) -> Sight;

    /// Whether the page's registration shows a word that is written now.
    fn is_fresh(&self, addr: usize) -> bool {
        static STAMPS: AtomicU64 = AtomicU64::new(1);
        let stamp = STAMPS.fetch_add(1, Relaxed);
        unsafe { (addr as *mut u64).write_volatile(stamp) };
        self.look(addr).word == stamp
    }

    fn hits(&self, addr: usize) -> bool {
        self.look(addr).registration == self.look(addr).registration
    }

    /// A cache that keeps nothing is never stale, so each case starts with a hit.
    fn prime(&self, addr: usize) {
        mrcache::monitor::wait_for_delivery().unwrap();
        assert!(self.is_fresh(addr), "stale before any change");
        testkit::eventually("a hit", || self.hits(addr));
    }
}

fn word(bytes: Vec<u8>) -> u64 {
    u64::from_ne_bytes(bytes.try_into().unwrap())
}

pub fn config(monitors: &str) -> Config {
    Config::default().with_monitors(monitors).unwrap()
}

pub struct Ours<J: Judge> {
    judge: J,
    cache: Cache<J::Registrar>,
}

pub fn ours(monitors: &str) -> Ours<UringJudge> {
    Ours::open(monitors)
}

impl<J: Judge> Ours<J> {
    pub fn open(monitors: &str) -> Self {
        let (judge, registrar) = J::open().unwrap();
        Self { judge, cache: Cache::new(registrar, config(monitors)).unwrap() }
    }

    pub fn monitors(&self) -> Vec<&'static str> {
        self.cache.monitors().collect()
    }
}

impl<J: Judge> Looks for Ours<J> {
    fn look(&self, addr: usize) -> Sight {
        let handle = self.cache.acquire_addr(addr, PAGE, Access::LOCAL_WRITE).unwrap();
        let word = word(self.judge.read(self.cache.registrar(), handle.key(), addr, 8));
        Sight { registration: self.cache.counters().misses, word }
    }
}

/// Whether io_uring can pin the page of every way. Older kernels refuse System V memory.
pub fn try_pins() -> Result<(), String> {
    let uring = Uring::with_slots(1).map_err(|why| why.to_string())?;
    let segment = crate::ways::detach();
    let request = Request::new(AddrRange::saturating(segment.addr, PAGE), Access::LOCAL_WRITE);
    let pinned = uring.register(&request).and_then(|key| uring.deregister(key));
    pinned.map_err(|why| format!("io_uring cannot pin System V memory here: {why}"))
}

/// `struct pins`.
#[repr(C)]
struct Pins {
    pin: extern "C" fn(usize, usize) -> u64,
    unpin: extern "C" fn(u64),
    read: extern "C" fn(u64, usize) -> u64,
}

static URING: LazyLock<Uring> = LazyLock::new(|| Uring::with_slots(2048).unwrap());
static PINNED: Mutex<BTreeMap<u64, FixedBuffer>> = Mutex::new(BTreeMap::new());
static PINS: Pins = Pins { pin, unpin, read };

extern "C" fn pin(addr: usize, len: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let request = Request::new(AddrRange::saturating(addr, len), Access::LOCAL_WRITE);
    let (number, key) = (NEXT.fetch_add(1, Relaxed), URING.register(&request).unwrap());
    PINNED.lock().unwrap().insert(number, key);
    number
}

extern "C" fn unpin(number: u64) {
    let key = PINNED.lock().unwrap().remove(&number).unwrap();
    URING.deregister(key).unwrap();
}

extern "C" fn read(number: u64, addr: usize) -> u64 {
    word(UringJudge.read(&URING, &PINNED.lock().unwrap()[&number], addr, 8))
}

/// An open plug-in: see `c/peer.h`.
pub struct Theirs {
    /// The peer calls into it until it is closed.
    library: ManuallyDrop<Library>,
    look: unsafe extern "C" fn(usize, usize) -> Sight,
}

impl Theirs {
    pub fn open(plugin: &Path) -> Self {
        unsafe {
            let library = ManuallyDrop::new(Library::new(plugin).unwrap());
            library.get::<unsafe extern "C" fn(*const Pins)>(b"peer_open").unwrap()(&PINS);
            Self { look: *library.get(b"peer_look").unwrap(), library }
        }
    }

    /// Shuts the peer down, and unloads it.
    pub fn close(self) {
        unsafe { self.library.get::<unsafe extern "C" fn()>(b"peer_close").unwrap()() };
        ManuallyDrop::into_inner(self.library).close().unwrap();
    }
}

impl Looks for Theirs {
    fn look(&self, addr: usize) -> Sight {
        unsafe { (self.look)(addr, PAGE) }
    }
}
