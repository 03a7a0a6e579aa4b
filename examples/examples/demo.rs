//! Sends malloc'd buffers through io_uring pins, frees and reuses them, and checks every byte:
//! first with nothing reporting the frees, then with the cache as it is meant to run, then with
//! no cache. Then it times what a large new buffer costs, with mrcache and without.
//!
//! ```sh
//! cargo run --release --example demo
//! ```

use anyhow::{Context, Result, ensure};
use mrcache::{Access, AddrRange, Cache, Config, Counters, Registrar, Request, UncachedReason};
use mrcache_alloc::Allocator;
use std::hint::black_box;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use uring_reg::Uring;

const BUFFERS: usize = 50;
const SENDS_PER_BUFFER: usize = 40;
const BUFFER_LEN: usize = 128 << 10;
const LARGE_LEN: usize = 64 << 20;

struct Report {
    monitors: Vec<&'static str>,
    counters: Counters,
    wrong_bytes: usize,
    /// In acquiring and releasing.
    registering: Duration,
    /// That, and the transfers.
    sending: Duration,
}

fn main() -> Result<()> {
    let config = Config::from_env()?;
    Uring::new().context("this demo pins memory through io_uring, which cannot be used here")?;
    // glibc would learn to keep blocks of this size. Other allocators give them back after a while.
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of malloc's.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, BUFFER_LEN as i32)
    };
    println!(
        "{BUFFERS} buffers of {} KiB: each is allocated, sent {SENDS_PER_BUFFER} times through an \
         io_uring pin, and freed.",
        BUFFER_LEN >> 10
    );

    // This one comes first. Once a monitor has started, every cache in the process hears it.
    let unwatched = run(Config::default().with_monitors("manual")?)?;
    show("A cache that nothing tells of the frees", &unwatched);
    let cached = run(config.clone())?;
    show("mrcache", &cached);
    let uncached = run(Config::default().with_monitors("none")?)?;
    show("No cache", &uncached);

    println!(
        "\nWith the cache, registering took {:.2} of the time, and sending as a whole {:.2}.",
        cached.registering.div_duration_f64(uncached.registering),
        cached.sending.div_duration_f64(uncached.sending),
    );
    if unwatched.wrong_bytes == 0 {
        println!("This allocator kept its pages, so the first run got away with it.");
    }
    ensure!(cached.wrong_bytes + uncached.wrong_bytes == 0, "wrong bytes were sent");
    time_new_buffers(config)
}

/// A buffer's first registration, and a loop that takes a new buffer for each transfer.
fn time_new_buffers(config: Config) -> Result<()> {
    let has_room = mrcache::lock_limit().is_none_or(|limit| limit >= 8 * LARGE_LEN);
    let len = if has_room { LARGE_LEN } else { 2 << 20 };
    let (bare, cache) = (Uring::new()?, Arc::new(Cache::new(Uring::new()?, config)?));
    let pin =
        |buffer: &[u8]| bare.register(&Request::new(AddrRange::of(buffer), Access::LOCAL_READ));
    println!("\nA new buffer of {} MiB", len >> 20);

    if has_room {
        let without = best(|| {
            let (buffer, start) = (vec![0_u8; len], Instant::now());
            let (key, time) = (pin(&buffer)?, start.elapsed());
            Ok(bare.deregister(key).map(|()| time)?)
        })?;
        let with = best(|| {
            cache.reclaim()?;
            let (buffer, start) = (vec![0_u8; len], Instant::now());
            Ok(cache.acquire(&buffer, Access::LOCAL_READ).map(|_handle| start.elapsed())?)
        })?;
        compare("registered before it is written", without, with, "the cache");
    }
    let without = best(|| {
        let start = Instant::now();
        let buffer = vec![1_u8; len];
        bare.deregister(pin(&buffer)?)?;
        drop(buffer);
        Ok(start.elapsed())
    })?;
    let allocator = Allocator::new(cache, Access::LOCAL_READ);
    let with = best(|| {
        let start = Instant::now();
        black_box(&mut allocator.alloc(len)?[..]).fill(1);
        Ok(start.elapsed())
    })?;
    compare("allocated, filled, registered and freed", without, with, "the allocator");
    if !has_room {
        println!("  With `ulimit -l unlimited`, this also shows what huge pages save on 64 MiB.");
    }
    Ok(())
}

fn best(mut timed: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    (0..5).try_fold(Duration::MAX, |best, _| Ok(best.min(timed()?)))
}

fn compare(what: &str, without: Duration, with: Duration, means: &str) {
    let ratio = without.div_duration_f64(with);
    println!("  {what}: {without:.1?} bare, {with:.1?} with {means}, {ratio:.1} times as fast");
}

fn run(config: Config) -> Result<Report> {
    let cache = Cache::new(Uring::new()?, config)?;
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: it only asks for the size.
    let pipe_len = usize::try_from(unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) })?;
    let mut received = vec![0; BUFFER_LEN];
    let (mut wrong_bytes, mut registering, mut sending) = (0, Duration::ZERO, Duration::ZERO);

    for number in 0..BUFFERS {
        let mut buffer = vec![0_u8; BUFFER_LEN];
        for send in 0..SENDS_PER_BUFFER {
            buffer.fill((number + send + 1) as u8);

            let start = Instant::now();
            let handle = cache.acquire(&buffer, Access::LOCAL_READ)?;
            let acquired = Instant::now();
            let mut done = 0;
            while done < BUFFER_LEN {
                // One thread plays both ends, so it writes no more than the pipe holds.
                let part = &buffer[done..BUFFER_LEN.min(done + pipe_len)];
                let sent = cache.registrar().write_fixed(&writer, handle.key(), part, None)?;
                reader.read_exact(&mut received[done..done + sent])?;
                done += sent;
            }
            let transfer = acquired.elapsed();
            drop(handle);
            let whole = start.elapsed();
            (sending, registering) = (sending + whole, registering + whole - transfer);

            if received != buffer {
                wrong_bytes +=
                    received.iter().zip(&buffer).filter(|(got, sent)| got != sent).count();
            }
        }
    }
    let (monitors, counters) = (cache.monitors().collect(), cache.counters());
    Ok(Report { monitors, counters, wrong_bytes, registering, sending })
}

fn show(title: &str, report: &Report) {
    let Counters { hits, misses, invalidations, evictions, .. } = report.counters;
    let uncached: u64 = UncachedReason::ALL.iter().map(|&why| report.counters.uncached(why)).sum();
    let monitors =
        if report.monitors.is_empty() { "none".into() } else { report.monitors.join("+") };
    let per_send = |time: Duration| time / (BUFFERS * SENDS_PER_BUFFER) as u32;
    println!("\n{title}\n  monitors  {monitors}");
    println!(
        "  counters  {hits} hits, {misses} misses ({uncached} uncached), \
         {invalidations} invalidations, {evictions} evictions"
    );
    println!(
        "  time      {:.1?} a send, of which {:.1?} registering",
        per_send(report.sending),
        per_send(report.registering)
    );
    match (report.wrong_bytes, BUFFERS * SENDS_PER_BUFFER * BUFFER_LEN) {
        (0, total) => println!("  data      all {total} bytes are right"),
        (wrong, total) => println!("  data      {wrong} of {total} bytes are WRONG"),
    }
}
