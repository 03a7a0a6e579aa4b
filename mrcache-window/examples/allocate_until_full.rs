//! Allocates windows until one rank can pin no more, and then carries on.
//!
//! ```text
//! cargo build -p mrcache-window --features mpi --examples
//! mpirun -n 4 target/debug/examples/allocate_until_full
//! ```
//!
//! The pins are io_uring's, so no NIC is needed. An ordinary user meets the lock limit. Root has
//! none, so the last rank also has few slots.

mod job;

use mrcache::{Access, Cache, Config};
use mrcache_window::{ErrorKind, Group, Windows};
use uring_reg::Uring;

const WINDOW: usize = 512 << 10;

fn main() {
    job::run(|world| {
        let slots = if world.rank() == world.size() - 1 { 12 } else { 64 };
        let cache = Cache::new(Uring::with_slots(slots)?, Config::from_env()?)?;
        let windows = Windows::new(cache, |key| key.index().into())?;
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;

        // Every rank leaves this loop in the same round, with the same error.
        let mut held = Vec::new();
        let error = loop {
            match windows.allocate(world, WINDOW, rights) {
                Ok(window) => held.push(window),
                Err(error) => break error,
            }
        };
        if !matches!(error.kind(), ErrorKind::LockLimit | ErrorKind::RegistrarFull) {
            return Err(error.into());
        }
        println!("rank {} has {} windows, and heard: {error}", world.rank(), held.len());

        for window in held {
            window.free(world)?;
        }
        let window = windows.allocate(world, WINDOW, rights)?;
        println!("rank {} carried on with {} bytes", world.rank(), window.local().len());
        Ok(window.free(world)?)
    });
}
