//! Workloads that count registrations and pinned bytes under each cache's default limits.

use crate::ENTRY;
use crate::library::Library;
use anyhow::{Result, bail};
use std::sync::Barrier;
use std::thread;
use testkit::{Pages, page_size};

const MIB: usize = 1 << 20;

fn map(len: usize) -> Pages {
    Pages::new(len.div_ceil(page_size()))
}

/// Acquires and releases each buffer in turn.
fn use_each(library: &Library, buffers: impl IntoIterator<Item = (usize, usize)>) -> Result<()> {
    buffers.into_iter().try_for_each(|buffer| library.hold([buffer], true).map(drop))
}

/// Returns the registrations that a workload has made, and the most MiB that were pinned at once.
pub fn run(library: &Library, workload: &str) -> Result<Vec<f64>> {
    library.tally(0);
    match workload {
        "both-ways" => {
            let memory = map(3500 * MIB);
            let mut directions = (0..200).map(|turn| turn % 2 == 1);
            directions
                .try_for_each(|writes| library.hold([(memory.addr, memory.len)], writes).map(drop))
        }
        "growing" => {
            let memory = map(64 * MIB);
            use_each(library, (ENTRY..=memory.len).step_by(ENTRY).map(|len| (memory.addr, len)))
        }
        "blocks" => random_blocks(library, &map(10_000 * MIB)),
        "pool" => {
            let memory = map(10_000 * MIB);
            let _pool = library.hold([(memory.addr, memory.len)], true)?;
            random_blocks(library, &memory)
        }
        "threads" => all_at_once(library, 8, &map(256 * MIB)),
        "slices" => {
            let (count, len) = (512, 500_000);
            let memory = map(count * len);
            let slices = (0..count).map(|index| (memory.addr + index * len, len));
            library.hold(slices.chain([(memory.addr, count * len)]), true).map(drop)
        }
        _ => bail!("there is no workload `kept-{workload}`"),
    }?;
    Ok(vec![library.registrations() as f64, (library.peak_bytes() / MIB) as f64])
}

fn random_blocks(library: &Library, memory: &Pages) -> Result<()> {
    const BLOCKS: usize = 40_000;
    let (mut rng, stride) = (fastrand::Rng::with_seed(1), memory.len / BLOCKS);
    use_each(library, (0..10 * BLOCKS).map(|_| (memory.addr + rng.usize(..BLOCKS) * stride, ENTRY)))
}

/// The registration takes 30 ms, as that of a large buffer does.
fn all_at_once(library: &Library, threads: usize, memory: &Pages) -> Result<()> {
    library.tally(30_000);
    let (together, buffer) = (Barrier::new(threads), (memory.addr, memory.len));
    let ask = || {
        together.wait();
        use_each(library, [buffer])
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(ask)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })
}
