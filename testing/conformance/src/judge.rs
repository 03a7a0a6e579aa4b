//! Telling a fresh registration from a stale one, by moving data through it.

use mrcache::{Access, Cache, Handle, Registrar};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A registrar with real pins, and a way to have the kernel or a device read through them.
pub trait Judge: Send + Sync + Sized + 'static {
    /// What makes the pins.
    type Registrar: Registrar;

    /// Opens the device, or says why it cannot be used here.
    fn open() -> Result<(Self, Self::Registrar), String>;

    /// What the device sees at `addr` through `key`, which has the right `LOCAL_WRITE`.
    /// Several threads may call it at once. It panics if the transfer fails.
    fn read(
        &self,
        registrar: &Self::Registrar,
        key: &<Self::Registrar as Registrar>::Key,
        addr: usize,
        len: usize,
    ) -> Vec<u8>;
}

/// Acquires `bytes`, overwrites them, and says whether the device sees the new values.
/// It panics if the request fails.
#[must_use]
pub fn is_fresh<J: Judge>(judge: &J, cache: &Cache<J::Registrar>, bytes: &mut [u8]) -> bool {
    let handle = cache.acquire(bytes, Access::LOCAL_WRITE).unwrap_or_else(|why| panic!("{why}"));
    sees_new_bytes(judge, cache.registrar(), &handle, bytes)
}

/// As [`is_fresh`], through a handle that the caller has.
#[must_use]
pub fn sees_new_bytes<J: Judge>(
    judge: &J,
    registrar: &J::Registrar,
    handle: &Handle<J::Registrar>,
    bytes: &mut [u8],
) -> bool {
    key_sees_new_bytes(judge, registrar, handle.key(), bytes)
}

pub(crate) fn key_sees_new_bytes<J: Judge>(
    judge: &J,
    registrar: &J::Registrar,
    key: &<J::Registrar as Registrar>::Key,
    bytes: &mut [u8],
) -> bool {
    stamp(bytes);
    judge.read(registrar, key, bytes.as_ptr() as usize, bytes.len()) == bytes
}

/// Fills `bytes` with a word that this process, and its parent, never used before.
fn stamp(bytes: &mut [u8]) {
    static STAMPS: AtomicU64 = AtomicU64::new(1);
    let word = (u64::from(std::process::id()) << 40 | STAMPS.fetch_add(1, Relaxed)).to_le_bytes();
    let mut done = word.len().min(bytes.len());
    bytes[..done].copy_from_slice(&word[..done]);
    while done < bytes.len() {
        let more = done.min(bytes.len() - done);
        bytes.copy_within(..more, done);
        done += more;
    }
}
