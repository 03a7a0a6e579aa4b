//! A library that hands out blocks of pages, with a monitor that vouches for them.
//!
//! It knows only `monitor-core`, and `mrcache` does not know it. A program that links both can say
//! `monitors=blocks`: blocks are then cached with nothing patched, and other memory is not.

#![allow(unexpected_cfgs, reason = "`inventory` names a system that this compiler lacks")]

use monitor_core::{
    AddrRange, Cause, Event, Monitor, Refusal, Role, Unwatchable, notify, register_monitor,
};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

fn live_blocks() -> MutexGuard<'static, Vec<AddrRange>> {
    static LIVE: Mutex<Vec<AddrRange>> = Mutex::new(Vec::new());
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Zeroed pages, which go back to the system when the block is dropped.
pub struct Block(AddrRange);

impl Block {
    /// Maps at least `len` bytes.
    pub fn new(len: usize) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses the address.
        let addr = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        if addr == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let range = AddrRange::saturating(addr as usize, len).to_pages();
        live_blocks().push(range);
        Ok(Self(range))
    }

    /// The block's bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped for as long as the block lives.
        unsafe { std::slice::from_raw_parts(self.0.start() as *const u8, self.0.len()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        live_blocks().retain(|range| *range != self.0);
        // Before the call: another thread may be given the address before it returns.
        notify(Event::new(self.0, Cause::Unmapped));
        // SAFETY: the pages are ours, and nothing borrows them.
        unsafe { libc::munmap(self.0.start() as *mut _, self.0.len()) };
    }
}

struct Blocks;

impl Monitor for Blocks {
    fn name(&self) -> &'static str {
        "blocks"
    }

    fn start(&self) -> Result<(), Refusal> {
        Ok(())
    }

    /// `Ok` is a promise to report every change, so we give it only for our own pages.
    fn watch(&self, range: AddrRange, _role: Role) -> Result<(), Unwatchable> {
        if live_blocks().iter().any(|block| block.contains(range)) {
            Ok(())
        } else {
            Err(Unwatchable::new("the memory is not in a block"))
        }
    }
}

static BLOCKS: Blocks = Blocks;
register_monitor!(BLOCKS);
