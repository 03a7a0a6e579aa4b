//! What a scenario has on each rank.

use crate::heap::NET_BYTES;
use crate::probe::Probe;
use mrcache::Access;
use mrcache_window::{
    DynamicWindow, Error, ErrorKind, Group, ProcessRead, Remote, RemoteRead, Windows,
};
use std::cell::Cell;
use std::fmt::Debug;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use xxhash_rust::xxh64::xxh64;

pub const RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// A group that keeps count of its calls, and hides its own allocations.
pub struct Tally<'a> {
    inner: &'a dyn Group,
    pub calls: Cell<u64>,
    /// A hash of the calls' kinds and lengths, in order.
    pub history: Cell<u64>,
}

impl<'a> Tally<'a> {
    pub fn new(inner: &'a dyn Group) -> Self {
        Self { inner, calls: Cell::new(0), history: Cell::new(0) }
    }

    fn count(&self, what: isize, call: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        self.calls.set(self.calls.get() + 1);
        self.history.set(xxh64(&what.to_le_bytes(), self.history.get()));
        let (bytes, result) = (NET_BYTES.get(), call());
        NET_BYTES.set(bytes);
        result
    }
}

impl Group for Tally<'_> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn reduce_min(&self, values: &mut [i64]) -> Result<(), Error> {
        self.count(values.len() as isize, || self.inner.reduce_min(values))
    }

    fn gather(&self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        self.count(-(mine.len() as isize), || self.inner.gather(mine, all))
    }
}

pub struct Rank<'a> {
    pub group: Tally<'a>,
    pub me: usize,
    pub size: usize,
    /// The rank after this one, in a ring.
    pub next: usize,
    pub windows: Windows<Probe>,
    pub reader: Arc<ProcessRead>,
    real_pins: bool,
}

impl<'a> Rank<'a> {
    pub fn new(group: &'a dyn Group, real_pins: bool) -> Self {
        let (me, size, windows) = (group.rank(), group.size(), Probe::windows(real_pins));
        let reader = Arc::new(ProcessRead::connect(group).unwrap());
        Self {
            group: Tally::new(group),
            me,
            size,
            next: (me + 1) % size,
            windows,
            reader,
            real_pins,
        }
    }

    pub fn probe(&self) -> &Probe {
        self.windows.cache().registrar()
    }

    pub fn dynamic(&self) -> DynamicWindow<Probe> {
        self.windows.create_dynamic(&self.group, Arc::clone(&self.reader)).unwrap()
    }

    /// Every rank's value. It is also a barrier.
    pub fn share(&self, value: u64) -> Vec<u64> {
        let mut all = vec![[0; 8]; self.size];
        self.group.gather(&value.to_le_bytes(), all.as_flattened_mut()).unwrap();
        all.into_iter().map(u64::from_le_bytes).collect()
    }

    pub fn barrier(&self) {
        self.share(0);
    }

    /// Checks that all ranks have this error, and have made the same collective calls.
    #[track_caller]
    pub fn assert_agreed(&self, error: &Error) {
        let mine = xxh64(format!("{error:?}").as_bytes(), self.group.history.get());
        assert_eq!(self.share(mine), vec![mine; self.size], "{error}");
    }

    #[track_caller]
    pub fn assert_nothing_pinned(&self) {
        assert_eq!(self.probe().count.load(SeqCst), 0);
        if self.real_pins {
            testkit::eventually("the kernel counts no pinned page", || pinned_kib() == 0);
        }
    }

    /// Collective: a function that reads any rank's `counter`, with no help from that rank.
    pub fn watch(&self, counter: &AtomicU64) -> impl Fn(usize) -> u64 + Clone + Send + use<> {
        let (places, reader) = (self.share(counter.as_ptr() as u64), Arc::clone(&self.reader));
        move |rank| loop {
            // The kernel may copy a byte at a time.
            let [once, again] = [(); 2].map(|()| get(&reader, rank, Remote::new(places[rank], 0)));
            if once == again {
                return once;
            }
        }
    }

    pub fn get(&self, rank: usize, from: Remote) -> u64 {
        get(&self.reader, rank, from)
    }

    pub fn put(&self, rank: usize, to: Remote, mut value: u64) {
        let pid = self.reader.pid(rank).unwrap() as libc::pid_t;
        let local = libc::iovec { iov_base: (&raw mut value).cast(), iov_len: 8 };
        let remote = libc::iovec { iov_base: to.addr() as *mut _, iov_len: 8 };
        // SAFETY: the scenarios keep no reference into the memory that they put to.
        assert_eq!(unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) }, 8);
    }
}

fn get(reader: &ProcessRead, rank: usize, from: Remote) -> u64 {
    let mut bytes = [0; 8];
    reader.read(rank, from, &mut bytes).unwrap();
    u64::from_ne_bytes(bytes)
}

/// The size of the fixed buffers of this process's fullest ring, as the kernel lists them.
/// `VmPin` does not count root's.
pub fn pinned_kib() -> u64 {
    let bytes = |text: String| -> u64 {
        let buffers = text.lines().filter_map(|line| line.split_once(": 0x")?.1.split_once('/'));
        buffers.map(|(_, len)| len.parse::<u64>().unwrap()).sum()
    };
    let files = fs::read_dir("/proc/self/fdinfo").unwrap();
    let texts = files.flat_map(|file| fs::read_to_string(file.unwrap().path()));
    texts.map(bytes).max().unwrap().div_ceil(1024)
}

/// The error, which must have this kind and say these words.
#[track_caller]
pub fn refusal(result: Result<impl Debug, Error>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}
