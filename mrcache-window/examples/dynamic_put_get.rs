//! Each rank attaches a buffer, puts a greeting into its neighbour's, and gets it back.
//!
//! ```text
//! cargo build -p mrcache-window --features mpi --examples
//! mpirun -n 4 target/debug/examples/dynamic_put_get
//! ```
//!
//! The transport is `process_vm_writev` and `process_vm_readv`, so the ranks share one machine.
//! Over RDMA, a resolved address and key go into a work request instead.

mod job;

use mrcache::{Access, Cache, Config};
use mrcache_window::{Group, ProcessRead, Remote, RemoteRead, Windows};
use std::io;
use std::sync::Arc;
use uring_reg::Uring;

fn main() {
    job::run(|world| {
        let (me, next) = (world.rank(), (world.rank() + 1) % world.size());
        let cache = Cache::new(Uring::new()?, Config::from_env()?)?;
        let reader = Arc::new(ProcessRead::connect(world)?);
        let windows = Windows::new(cache, |key| key.index().into())?;
        let window = windows.create_dynamic(world, Arc::clone(&reader))?;

        // Attaching is local. The address travels by the program's own means.
        let mut buffer = vec![0_u8; 4096];
        let addr = buffer.as_mut_ptr() as usize;
        window.attach(addr, buffer.len(), Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let mut addrs = vec![[0; 8]; world.size()];
        world.gather(&(addr as u64).to_le_bytes(), addrs.as_flattened_mut())?;
        let theirs = u64::from_le_bytes(addrs[next]);

        let greeting = format!("hello from rank {me}");
        let place = window.resolve(next, theirs + 100, greeting.len() as u64)?;
        put(reader.pid(next)?, place, greeting.as_bytes())?;
        let mut echo = vec![0; greeting.len()];
        reader.read(next, place, &mut echo)?;
        println!("rank {me} got back from rank {next}: {}", String::from_utf8(echo)?);

        let barrier = || world.reduce_min(&mut [0]);
        barrier()?;
        window.detach(addr)?;
        barrier()?;
        let refusal = window.resolve(next, theirs, 1).expect_err("it has been detached");
        println!("rank {me} after the detach: {refusal}");
        Ok(window.free(world)?)
    });
}

fn put(pid: u32, to: Remote, bytes: &[u8]) -> io::Result<()> {
    let local = libc::iovec { iov_base: bytes.as_ptr() as *mut _, iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: to.addr() as *mut _, iov_len: bytes.len() };
    // SAFETY: `bytes` is only read, and the target has attached its side for writing.
    let written = unsafe { libc::process_vm_writev(pid as libc::pid_t, &local, 1, &remote, 1, 0) };
    if written == bytes.len() as isize { Ok(()) } else { Err(io::Error::last_os_error()) }
}
