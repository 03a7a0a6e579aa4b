//! Times one workload on one cache, and prints the figures. Hooks are process-wide, so
//! `cargo xtask bench` starts this program anew for each.

mod calls;
mod changes;
mod contender;
mod defaults;
mod flight;
mod hits;
mod kept;
mod library;
mod mappings;
mod nics;
mod pins;
mod scale;
mod transfers;

use anyhow::{Result, bail};
use contender::Contender;
use std::time::Instant;

/// The size of an entry.
const ENTRY: usize = 64 << 10;
/// The size of a request that hits.
const REQUEST: usize = 4 << 10;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name, options, workload, size] = &args[..] else {
        bail!("usage: mrcache-bench bare|rust|LIBRARY OPTIONS WORKLOAD SIZE");
    };
    let size: usize = size.parse()?;
    let open = |max_entries: usize| Contender::open(name, options, max_entries);
    let figures = match workload.as_str() {
        "hit" => hits::hit(&open(usize::MAX)?, size, 1, true)?,
        "hit-shifted" => hits::shifted(&open(usize::MAX)?, size, REQUEST)?,
        "hit-sharing" => hits::shifted(&open(usize::MAX)?, size, 16)?,
        "hit-shared" => hits::hit(&open(usize::MAX)?, size, 2, true)?,
        "hit-apart" => hits::hit(&open(usize::MAX)?, size, 2, false)?,
        "hit-beside-churn" => hits::beside_churn(&open(usize::MAX)?, size)?,
        "spaced" => hits::spaced(&open(usize::MAX)?, size)?,
        "in-order" => flight::packed(&open(usize::MAX)?, flight::LARGE, size, true)?,
        "any-order" => flight::packed(&open(usize::MAX)?, flight::LARGE, size, false)?,
        "small" => flight::packed(&open(usize::MAX)?, flight::SMALL, size, true)?,
        "progress-thread" => flight::with_a_progress_thread(&open(usize::MAX)?)?,
        _ if let Some(way) = workload.strip_prefix("call-") => match size {
            0 => calls::run(&open(usize::MAX)?, "plain", 1000, 1)?,
            _ => calls::run(&open(usize::MAX)?, way, size, 1)?,
        },
        _ if let Some(way) = workload.strip_prefix("shared-call-") => {
            calls::run(&open(usize::MAX)?, way, 1, size)?
        }
        _ if workload.starts_with("kept-") => kept::run(open(0)?.library()?, &workload[5..])?,
        "discard-far" => changes::discard(&open(usize::MAX)?, size, false)?,
        "discard-near" => changes::discard(&open(usize::MAX)?, size, true)?,
        "map-miss-unmap" => changes::map_miss_unmap(&open(usize::MAX)?, size > 0)?,
        "evict" => changes::evict(&open(size)?, size)?,
        "evict-beside" => changes::evict_beside_threads(&open(16)?, size)?,
        "malloc" => changes::malloc(&open(usize::MAX)?)?,
        "start" => vec![open(usize::MAX)?.start_up],
        "start-beside-code" => defaults::start_beside_code(size, || open(usize::MAX))?,
        "hit-file" => defaults::hit_on_file(&open(usize::MAX)?)?,
        "entries" => scale::entries_cost(&open(usize::MAX)?, size)?,
        "array" => scale::plain_array(size)?,
        "handles" => scale::handles(options, size)?,
        "driver-calls" => mappings::driver_calls(options, size)?,
        _ if let Some(memory) = workload.strip_prefix("first-") => {
            pins::first(name, options, memory, size)?
        }
        "asking" => pins::asking(name, options, size)?,
        "new-filled" => pins::new_buffers(name, options, size, true)?,
        "new-small" => pins::new_buffers(name, options, size, false)?,
        "nics" => nics::register_with(size)?,
        "transfer" => transfers::transfer(options, size, name == "bare")?,
        _ => bail!("there is no workload `{workload}`"),
    };
    figures.iter().for_each(|figure| println!("{figure}"));
    Ok(())
}

/// The nanoseconds that each of the `count` operations in `body` takes.
fn time(count: usize, body: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    body()?;
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// The best of `runs` timings.
fn best(runs: usize, count: usize, mut body: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..runs).try_fold(f64::MAX, |best, _| Ok(best.min(time(count, &mut body)?)))
}
