//! Sends from a host buffer and from CUDA buffers through one cache.
//!
//! It needs an RDMA device and an NVIDIA GPU: `cargo run --example host_and_device`.
//! `cargo xtask gpu example` runs it with neither, on Soft-RoCE and a stand-in driver.

use anyhow::{Context, Result, ensure};
use libloading::Library;
use mrcache::{Access, Cache, Config};
use mrcache_rc::{Local, QueuePair};
use verbs_reg::{Domain, Verbs};

const LEN: usize = 1 << 20;

/// Both ends of a connection, in one process.
struct Loopback {
    cache: Cache<Verbs>,
    sender: QueuePair,
    receiver: QueuePair,
    inbox: Vec<u8>,
}

impl Loopback {
    /// Sends `LEN` bytes, and checks what arrives. Nothing here cares where `addr` points.
    fn send(&mut self, addr: usize, expected: u8) -> Result<()> {
        let into = self.cache.acquire(&self.inbox, Access::LOCAL_WRITE)?;
        let hits = self.cache.counters().hits;
        let from = self.cache.acquire_addr(addr, LEN, Access::LOCAL_READ)?;
        let how = if self.cache.counters().hits > hits { "hit" } else { "miss" };

        let inbox = self.inbox.as_mut_ptr() as usize;
        // SAFETY: neither buffer is touched until both requests have completed.
        unsafe {
            self.receiver.post_recv(0, Local { addr: inbox, len: LEN, lkey: into.key().lkey() })?;
            self.sender.post_send(0, Local { addr, len: LEN, lkey: from.key().lkey() })?;
        }
        self.sender.wait()?.check()?;
        self.receiver.wait()?.check()?;
        ensure!(self.inbox.iter().all(|&byte| byte == expected), "other bytes arrived");
        println!("{how}: sent {} memory at {addr:#x}", from.location().kind);
        Ok(())
    }
}

fn main() -> Result<()> {
    let domain = Domain::open_first()?;
    let (sender, receiver) = QueuePair::pair(&domain, &domain)?;
    let cache = Cache::new(Verbs::new(domain), Config::from_env()?)?;
    let mut link = Loopback { cache, sender, receiver, inbox: vec![0; LEN] };

    let host = vec![1u8; LEN];
    link.send(host.as_ptr() as usize, 1)?;
    link.send(host.as_ptr() as usize, 1)?;

    // The cache notices the driver, though it is loaded only now.
    let cuda = Cuda::open().context("cannot use CUDA")?;
    for byte in [2, 3] {
        // The second buffer is likely to get the address of the first, but never its key.
        let device = cuda.upload(&vec![byte; LEN])?;
        link.send(device, byte)?;
        link.send(device, byte)?;
        cuda.free(device)?;
    }
    Ok(())
}

/// Just enough of the driver's interface. A program would use the runtime, or its framework's.
struct Cuda(Library);

macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        // SAFETY: the types are those of `cuda.h`, and each pointer is valid for its use.
        let code = unsafe {
            $cuda.0.get::<unsafe extern "C" fn($($type),*) -> i32>(name.as_bytes())?($($argument),*)
        };
        ensure!(code == 0, "{name} failed with error {code}");
    }};
}

impl Cuda {
    fn open() -> Result<Self> {
        // SAFETY: the driver's constructors may run at any time.
        let cuda = Self(unsafe { Library::new("libcuda.so.1") }?);
        let (mut device, mut context) = (0, 0);
        call!(cuda, cuInit(0 => u32));
        call!(cuda, cuDeviceGet(&mut device => *mut i32, 0 => i32));
        call!(cuda, cuDevicePrimaryCtxRetain(&mut context => *mut usize, device => i32));
        call!(cuda, cuCtxSetCurrent(context => usize));
        Ok(cuda)
    }

    fn upload(&self, bytes: &[u8]) -> Result<usize> {
        let (mut addr, len) = (0, bytes.len());
        call!(self, cuMemAlloc_v2(&mut addr => *mut usize, len => usize));
        call!(self, cuMemcpyHtoD_v2(addr => usize, bytes.as_ptr() => *const u8, len => usize));
        // A copy from pageable memory may return before the bytes are on the device.
        call!(self, cuStreamSynchronize(0 => usize));
        Ok(addr)
    }

    fn free(&self, addr: usize) -> Result<()> {
        call!(self, cuMemFree_v2(addr => usize));
        Ok(())
    }
}
