//! Workloads in which every request hits.

use crate::changes::map_use_unmap;
use crate::contender::{Contender, entries, first_entry};
use crate::{ENTRY, REQUEST, best};
use anyhow::Result;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

pub const REQUESTS: usize = 1 << 19;
/// Enough for one pass to fall in a quiet moment, on a shared machine.
pub const PASSES: usize = 16;

/// Random requests within `count` entries from `addr`.
pub fn requests(addr: usize, count: usize) -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..REQUESTS).map(|_| addr + rng.usize(..count * ENTRY / REQUEST) * REQUEST).collect()
}

/// The time of a hit on the slowest of `threads`, which each use `count` entries.
pub fn hit(contender: &Contender, count: usize, threads: usize, shared: bool) -> Result<Vec<f64>> {
    let stride = if shared { 0 } else { count };
    let memory = contender.fill(count + stride * (threads - 1))?;
    let (together, finished) = (Barrier::new(threads), AtomicBool::new(false));
    let work = |index: usize| {
        let requests = requests(first_entry(&memory) + index * stride * ENTRY, count);
        let pass = || contender.use_all(&requests, REQUEST);
        pass()?;
        together.wait();
        // Thread 0 is timed, and the others keep it company to the end.
        while index > 0 && !finished.load(Relaxed) {
            pass()?;
        }
        let result = if index > 0 {
            Ok(0.0)
        } else if threads > 1 {
            crate::time(8 * REQUESTS, || (0..8).try_for_each(|_| pass()))
        } else {
            best(PASSES, REQUESTS, pass)
        };
        finished.store(true, Relaxed);
        result
    };
    contender.expect_misses(0, || {
        thread::scope(|scope| {
            (1..threads).for_each(|index| _ = scope.spawn(move || work(index)));
            Ok(vec![work(0)?])
        })
    })
}

/// The time of a hit on entries that start `offset` bytes after a multiple of their size.
/// Unless that is whole pages, neighbours share a page, and each request is for a whole buffer.
pub fn shifted(contender: &Contender, count: usize, offset: usize) -> Result<Vec<f64>> {
    let (memory, _) = entries(count + 1);
    let first = first_entry(&memory) + offset;
    let buffers: Vec<usize> = (0..count).map(|index| first + index * ENTRY).collect();
    contender.use_all(&buffers, ENTRY)?;
    let (mut requests, mut len) = (requests(first, count), REQUEST);
    if !offset.is_multiple_of(REQUEST) {
        requests.iter_mut().for_each(|addr| *addr -= (*addr - first) % ENTRY);
        len = ENTRY;
    }
    contender.expect_misses(0, || {
        Ok(vec![best(PASSES, REQUESTS, || contender.use_all(&requests, len))?])
    })
}

/// The time of a hit on entries that have a gap of one request between them, so that they start at
/// every multiple of that.
pub fn spaced(contender: &Contender, count: usize) -> Result<Vec<f64>> {
    let (memory, _) = entries(count + count / 16 + 2);
    let start = |index: usize| first_entry(&memory) + REQUEST + index * (ENTRY + REQUEST);
    contender.use_all(&(0..count).map(start).collect::<Vec<usize>>(), ENTRY)?;
    let spread = |offset: usize| start(offset / ENTRY) + offset % ENTRY;
    let requests: Vec<usize> = requests(0, count).into_iter().map(spread).collect();
    contender.expect_misses(0, || {
        Ok(vec![best(PASSES, REQUESTS, || contender.use_all(&requests, REQUEST))?])
    })
}

/// The median and the 99.9th percentile of single hits, with the reading of the clock, while
/// another thread maps, misses and unmaps.
pub fn beside_churn(contender: &Contender, count: usize) -> Result<Vec<f64>> {
    let memory = contender.fill(count)?;
    let requests = requests(first_entry(&memory), count);
    let mut times = vec![u32::MAX; REQUESTS];
    let (together, finished) = (Barrier::new(2), AtomicBool::new(false));
    thread::scope(|scope| {
        let churn = scope.spawn(|| {
            together.wait();
            while !finished.load(Relaxed) {
                map_use_unmap(contender, false)?;
            }
            anyhow::Ok(())
        });
        together.wait();
        let measure = |(request, time): (&[usize], &mut u32)| {
            let start = Instant::now();
            let result = contender.use_all(request, REQUEST);
            *time = start.elapsed().as_nanos() as u32;
            result
        };
        let result =
            (0..2).try_for_each(|_| requests.chunks(1).zip(&mut times).try_for_each(measure));
        finished.store(true, Relaxed);
        result.and(churn.join().expect("it does not panic"))
    })?;
    times.sort_unstable();
    Ok(vec![median(&times), times[REQUESTS - REQUESTS / 1000].into()])
}

/// Some clocks tick every 10 ns, which is longer than a hit. A time between two ticks is read as
/// either, in proportion, so this averages the readings within a tick of the middle one.
fn median(sorted: &[u32]) -> f64 {
    let middle = sorted[sorted.len() / 2];
    let near = sorted.iter().filter(|time| time.abs_diff(middle) <= 12);
    near.clone().map(|time| f64::from(*time)).sum::<f64>() / near.count() as f64
}
