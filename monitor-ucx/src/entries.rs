//! The first bytes of libc's memory functions, which is where every patcher writes its jump.

use monitor_core::Refusal;
use mrcache_process::Library;
use std::ffi::CStr;

const NAMES: [&CStr; 8] =
    [c"mmap", c"munmap", c"mremap", c"madvise", c"shmat", c"shmdt", c"brk", c"sbrk"];

/// Enough to hold the target of a jump, so that one patcher's differs from another's.
type Bytes = [u64; if cfg!(target_arch = "x86_64") { 2 } else { 5 }];

/// The functions' addresses, in the order of `NAMES`, and their bytes at one moment.
pub(crate) struct Entries([(usize, Bytes); NAMES.len()]);

impl Entries {
    /// libc's own functions, which its allocator calls, whatever the names mean to the program.
    pub(crate) fn read() -> Result<Self, Refusal> {
        let find = || {
            let libc = Library::loaded(c"libc.so.6")?;
            let mut entries = [Default::default(); NAMES.len()];
            for (entry, name) in entries.iter_mut().zip(NAMES) {
                let addr = libc.address(name)?.as_ptr() as usize;
                *entry = (addr, bytes_at(addr));
            }
            Some(Self(entries))
        };
        find().ok_or(Refusal::new("UCX's hooks can only be checked on a shared glibc"))
    }

    /// The same functions as they are now. It does not take the dynamic loader's lock.
    pub(crate) fn read_again(&self) -> Self {
        Self(self.0.map(|(addr, _)| (addr, bytes_at(addr))))
    }

    pub(crate) fn addresses(&self) -> [usize; NAMES.len()] {
        self.0.map(|(addr, _)| addr)
    }

    #[inline]
    pub(crate) fn are_unchanged(&self) -> bool {
        self.0.iter().all(|(addr, was)| bytes_at(*addr) == *was)
    }
}

#[inline]
fn bytes_at(addr: usize) -> Bytes {
    let words = (addr & !(size_of::<u64>() - 1)) as *const u64;
    // SAFETY: aligned words of libc's code, which lies outside any Rust allocation.
    std::array::from_fn(|index| unsafe { words.add(index).read_volatile() })
}
