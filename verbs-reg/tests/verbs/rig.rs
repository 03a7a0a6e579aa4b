//! A connection to a peer in the same process, whose memory no cache knows.

use mrcache::{Access, AddrRange, Cache, Config, Handle, Registrar, Request};
use mrcache_rc::{Local, QueuePair, Remote, Status};
use std::slice;
use testkit::{Pages, page_size};
use verbs_reg::{Domain, Key, Verbs};

/// The most that one transfer moves.
pub const PEER_LEN: usize = 64 << 10;

pub struct Wire {
    pub ours: QueuePair,
    pub theirs: QueuePair,
    registrar: Verbs,
    key: Option<Key>,
    memory: Pages,
}

impl Wire {
    /// The peer has a domain of its own, on the same device.
    pub fn new(domain: &Domain) -> Self {
        let peer = Domain::open_first().unwrap();
        let (ours, theirs) = QueuePair::pair(domain, &peer).unwrap();
        let (registrar, memory) = (Verbs::new(peer), Pages::new(PEER_LEN / page_size()));
        let request = Request::new(range(&memory), Access::REMOTE_WRITE);
        let key = Some(registrar.register(&request).unwrap());
        Self { ours, theirs, registrar, key, memory }
    }

    /// The first `len` bytes of the peer's memory.
    pub fn peer(&self, len: usize) -> Local {
        Local { addr: self.memory.addr, len, lkey: self.key.as_ref().unwrap().lkey() }
    }

    /// Sends bytes, and returns what the peer received.
    pub fn send(&self, from: Local) -> Vec<u8> {
        // SAFETY: neither buffer is used until both completions have come.
        unsafe {
            self.theirs.post_recv(0, self.peer(from.len)).unwrap();
            self.ours.post_send(0, from).unwrap();
        }
        self.ours.wait().unwrap().check().unwrap();
        bytes(self.memory.addr, self.theirs.wait().unwrap().check().unwrap().len)
    }

    /// Has the peer write `len` times `value` at `to`. A failure ends the connection.
    pub fn peer_writes(&self, value: u8, len: usize, to: Remote) -> Status {
        fill(self.memory.addr, len, value);
        // SAFETY: neither buffer is used until the completion has come.
        unsafe { self.theirs.post_write(0, self.peer(len), to) }.unwrap();
        self.theirs.wait().unwrap().status
    }

    /// Has the peer read `len` bytes. A failure ends the connection.
    pub fn peer_reads(&self, len: usize, from: Remote) -> Result<Vec<u8>, Status> {
        // SAFETY: as above.
        unsafe { self.theirs.post_read(0, self.peer(len), from) }.unwrap();
        match self.theirs.wait().unwrap().status {
            Status::Success => Ok(bytes(self.memory.addr, len)),
            failure => Err(failure),
        }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // A forked child is refused.
        let _ = self.registrar.deregister(self.key.take().unwrap());
    }
}

/// Runs the test's body once for each monitor, in a process of its own.
pub fn under_each_monitor(variables: &[(&str, &str)], body: impl Fn()) {
    for monitor in ["memhooks", "uffd"] {
        testkit::isolated_with(
            |command| _ = command.env("MRCACHE_MONITORS", monitor).envs(variables.iter().copied()),
            &body,
        );
    }
}

pub fn cache_on(registrar: Verbs) -> Cache<Verbs> {
    Cache::new(registrar, Config::from_env().unwrap()).unwrap()
}

/// A domain on the first device, and a cache on that.
pub fn open() -> (Domain, Cache<Verbs>) {
    let domain = Domain::open_first().unwrap();
    (domain.clone(), cache_on(Verbs::new(domain)))
}

pub fn local(handle: &Handle<Verbs>, addr: usize, len: usize) -> Local {
    Local { addr, len, lkey: handle.key().lkey() }
}

pub fn remote(handle: &Handle<Verbs>, addr: usize) -> Remote {
    Remote { addr: addr as u64, rkey: handle.key().rkey() }
}

pub fn range(pages: &Pages) -> AddrRange {
    AddrRange::new(pages.addr, pages.len).unwrap()
}

/// `count` pages, each byte of which is `value`.
pub fn pages_of(value: u8, count: usize) -> Pages {
    let pages = Pages::new(count);
    fill(pages.addr, pages.len, value);
    pages
}

pub fn fill(addr: usize, len: usize, value: u8) {
    // SAFETY: the tests pass their own writable memory, to which no reference points.
    unsafe { (addr as *mut u8).write_bytes(value, len) };
}

pub fn bytes(addr: usize, len: usize) -> Vec<u8> {
    // SAFETY: the tests pass their own memory, with no transfer into it in flight.
    unsafe { slice::from_raw_parts(addr as *const u8, len) }.to_vec()
}

/// What the kernel says that this process has pinned.
pub fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
