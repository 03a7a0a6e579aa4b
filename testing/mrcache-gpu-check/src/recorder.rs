//! A registrar that pins nothing, and notes which allocation each registration was made for.

use crate::gpu::Gpu;
use crate::standin::StandIn;
use mrcache::{Capabilities, Registrar, RegistrarError, Request};
use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};

pub struct Registration {
    pub serial: u64,
    len: usize,
    /// The buffer ID at the time, for device memory.
    pub id: Option<u64>,
    /// Why there was no dma-buf.
    pub no_dma_buf: Option<String>,
    /// The dma-buf, if the recorder holds on to them.
    pub dma_buf: Option<OwnedFd>,
}

#[derive(Default)]
pub struct Recorder {
    /// Set once the driver is initialised, which may be after the cache has opened.
    pub gpu: OnceLock<&'static Gpu>,
    /// Has registrations keep their dma-bufs open, and so the memory in use, as a NIC's do.
    pub holds_dma_bufs: AtomicBool,
    /// Has it say that it pins only by dma-buf, until some memory has none. It otherwise passes for
    /// peer memory.
    pub uses_dma_bufs: AtomicBool,
    /// The bytes that it has room for, as in a BAR1. 0 is no bound.
    pub window: AtomicUsize,
    pub refusals: AtomicUsize,
    declared: Capabilities,
    pinned: AtomicUsize,
    last_serial: AtomicU64,
    live: Mutex<BTreeSet<u64>>,
}

impl Recorder {
    pub fn declaring(declared: Capabilities) -> Self {
        Self { declared, ..Self::default() }
    }

    /// The serial number that the next registration will get.
    pub fn next_serial(&self) -> u64 {
        self.last_serial.load(Relaxed)
    }

    /// The serial numbers of the registrations that exist.
    pub fn live(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.live.lock().expect("no holder panics")
    }
}

impl Registrar for Recorder {
    type Key = Registration;

    fn register(&self, request: &Request) -> Result<Registration, RegistrarError> {
        let (len, window) = (request.range().len(), self.window.load(Relaxed));
        if window != 0 && self.pinned.load(Relaxed) + len > window {
            self.refusals.fetch_add(1, Relaxed);
            return Err(RegistrarError::new(libc::ENOBUFS, "the window is full"));
        }
        let serial = self.last_serial.fetch_add(1, Relaxed);
        let mut registration =
            Registration { serial, len, id: None, no_dma_buf: None, dma_buf: None };
        if !request.location().kind.is_host() {
            let gpu = self.gpu.get().expect("device memory has a driver");
            let id = gpu.buffer_id(request.range().start());
            registration.id =
                Some(id.map_err(|why| RegistrarError::new(libc::EIO, why.to_string()))?);
            match export(gpu, request) {
                Ok(fd) => registration.dma_buf = self.holds_dma_bufs.load(Relaxed).then_some(fd),
                Err(why) => {
                    self.uses_dma_bufs.store(false, Relaxed);
                    registration.no_dma_buf = Some(why);
                }
            }
        }
        self.pinned.fetch_add(len, Relaxed);
        self.live().insert(serial);
        Ok(registration)
    }

    fn deregister(&self, key: Registration) -> Result<(), RegistrarError> {
        self.pinned.fetch_sub(key.len, Relaxed);
        self.live().remove(&key.serial);
        Ok(())
    }

    fn capabilities(&self) -> Capabilities {
        self.declared
    }

    fn uses_only_dmabufs(&self) -> bool {
        self.uses_dma_bufs.load(Relaxed)
    }
}

/// Exports a dma-buf. A wrong one is a panic, which fails the request.
fn export(gpu: &Gpu, request: &Request) -> Result<OwnedFd, String> {
    let dma_buf = request.export_dmabuf().map_err(|why| why.to_string())?;
    // SAFETY: the descriptor is open.
    let flags = unsafe { libc::fcntl(dma_buf.fd.as_raw_fd(), libc::F_GETFD) };
    assert_eq!(flags, libc::FD_CLOEXEC, "the dma-buf would leak into other programs");
    let file = File::from(dma_buf.fd);
    if StandIn::of(gpu.library()).is_some() {
        let mut start = [0; 8];
        file.read_exact_at(&mut start, 0).expect("it holds its start");
        let first_byte = u64::from_ne_bytes(start) + dma_buf.offset;
        assert_eq!(first_byte, request.range().start() as u64, "the dma-buf's offset is wrong");
    }
    Ok(file.into())
}
