//! Sends malloc'd buffers through io_uring pins, frees and reuses them, and checks every byte:
//! first with nothing reporting the frees, then with the cache as it is meant to run, then with
//! no cache.
//!
//! ```sh
//! cargo run --release --example demo
//! ```

use anyhow::{Context, Result, ensure};
use mrcache::{Access, Cache, Config, Counters, UncachedReason};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use uring_reg::Uring;

const BUFFERS: usize = 50;
const SENDS_PER_BUFFER: usize = 40;
const BUFFER_LEN: usize = 128 << 10;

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
    let cached = run(config)?;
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
    Ok(())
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
