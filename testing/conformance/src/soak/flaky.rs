//! A registrar with real pins that fails now and then, in every way that it may.

use crate::{Judge, UringJudge};
use mrcache::{Error, Registrar, RegistrarError, Request};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use uring_reg::{FixedBuffer, Uring};

const EXCUSE: &str = "on purpose";
/// Few, so that the ring really fills up.
const SLOTS: usize = 512;

/// How many such registrars exist.
pub(super) static OPEN: AtomicUsize = AtomicUsize::new(0);
/// How many registrations they have.
pub(super) static LIVE: AtomicUsize = AtomicUsize::new(0);
pub(super) static FAILURES: AtomicU64 = AtomicU64::new(0);

/// A clone judges a handle after its cache has gone.
#[derive(Clone)]
pub(super) struct Flaky(Arc<Counted>);

struct Counted(Uring);

impl Drop for Counted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

pub(super) fn is_cause_of(error: &Error) -> bool {
    error.to_string().contains(EXCUSE)
}

fn sometimes_fail() -> Result<(), RegistrarError> {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let errno = match CALLS.fetch_add(1, Relaxed) % 401 {
        0 => libc::ENOMEM,
        100 => libc::ENOSPC,
        200 => libc::EIO,
        300 => 0,
        _ => return Ok(()),
    };
    FAILURES.fetch_add(1, Relaxed);
    if errno == 0 {
        std::panic::resume_unwind(Box::new(EXCUSE)); // A panic that prints nothing.
    }
    Err(RegistrarError::new(errno, EXCUSE))
}

impl Registrar for Flaky {
    type Key = FixedBuffer;

    fn register(&self, request: &Request) -> Result<FixedBuffer, RegistrarError> {
        sometimes_fail()?;
        self.0.0.register(request).inspect(|_| _ = LIVE.fetch_add(1, Relaxed))
    }

    fn deregister(&self, key: FixedBuffer) -> Result<(), RegistrarError> {
        self.0.0.deregister(key)?;
        LIVE.fetch_sub(1, Relaxed);
        sometimes_fail()
    }
}

pub(super) struct FlakyJudge;

impl Judge for FlakyJudge {
    type Registrar = Flaky;

    fn open() -> Result<(Self, Flaky), String> {
        let uring = Uring::with_slots(SLOTS).map_err(|why| why.to_string())?;
        OPEN.fetch_add(1, Relaxed);
        Ok((Self, Flaky(Counted(uring).into())))
    }

    fn read(&self, flaky: &Flaky, key: &FixedBuffer, addr: usize, len: usize) -> Vec<u8> {
        UringJudge.read(&flaky.0.0, key, addr, len)
    }
}
