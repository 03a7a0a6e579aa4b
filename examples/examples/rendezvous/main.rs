//! Two processes move messages between ordinary malloc'd buffers with no copy, and report the
//! bandwidth with the cache and without. `protocol.rs` is the transport; this file measures it.
//!
//! ```text
//! node-a$ rendezvous --listen node-a:18515 --device mlx5_0
//! node-b$ rendezvous --connect node-a:18515 --device mlx5_0
//! ```
//!
//! With no NIC at hand: `cargo build --example rendezvous`, then
//! `cargo xtask guest -- target/debug/examples/rendezvous --max-size 65536 --messages 20`.

mod options;
mod protocol;

use anyhow::{Context, Result, ensure};
use mrcache::{Cache, Config};
use mrcache_rc::{Address, QueuePair};
use options::{Options, Role};
use protocol::Endpoint;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, iter, thread};
use verbs_reg::{Domain, Verbs};

fn main() -> ExitCode {
    match Options::parse().and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rendezvous: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let domain = options.device.as_deref().map_or_else(Domain::open_first, Domain::open)?;
    match &options.role {
        Role::Listen(at) => {
            let listener =
                TcpListener::bind(at).with_context(|| format!("cannot listen at {at}"))?;
            receive(&domain, &listener)
        }
        Role::Connect(to) => {
            let socket = TcpStream::connect(to).with_context(|| format!("cannot reach {to}"))?;
            send(&domain, socket, options)
        }
        Role::Both => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let mut sender = Command::new(env::current_exe()?);
            sender
                .args(env::args().skip(1))
                .arg("--connect")
                .arg(listener.local_addr()?.to_string());
            // On a thread of its own, so that it cannot outwait a sender that has failed.
            let receiver = thread::spawn(move || {
                receive(&domain, &listener).inspect_err(|error| eprintln!("receiver: {error:#}"))
            });
            ensure!(sender.status()?.success(), "the sender failed");
            receiver.join().expect("the receiver does not panic")
        }
    }
}

fn send(domain: &Domain, mut socket: TcpStream, options: &Options) -> Result<()> {
    let caches = caches(domain)?;
    let mut endpoint = Endpoint::sender(connect(domain, &mut socket)?, &caches[0])?;
    socket.write_all([options.max_size, options.messages].map(u32::to_be_bytes).as_flattened())?;

    println!("{:>10} | {:^24} | {:^24}", "", "with the cache", "without");
    println!("{:>10}{}", "bytes", " |       MB/s registrations".repeat(2));
    for size in sizes(options.max_size) {
        let mut row = format!("{size:>10}");
        for cache in &caches {
            let mut buffer = pattern(size);
            let (started, misses) = (Instant::now(), cache.counters().misses);
            for index in 0..options.messages {
                stamp(&mut buffer, index);
                endpoint.send(cache, &buffer)?;
            }
            let rate = size as f64 * f64::from(options.messages) / started.elapsed().as_secs_f64();
            row += &format!(" | {:>10.1} {:>13}", rate / 1e6, cache.counters().misses - misses);
            // The receiver checks the bytes off the clock.
            socket.read_exact(&mut [0]).context("the receiver has gone")?;
        }
        println!("{row}");
    }
    Ok(())
}

fn receive(domain: &Domain, listener: &TcpListener) -> Result<()> {
    let caches = caches(domain)?;
    let (mut socket, _) = listener.accept()?;
    let mut endpoint = Endpoint::receiver(connect(domain, &mut socket)?, &caches[0])?;
    let mut plan = [[0; 4]; 2];
    socket.read_exact(plan.as_flattened_mut())?;
    let [max_size, messages] = plan.map(u32::from_be_bytes);

    for size in sizes(max_size) {
        for cache in &caches {
            let (mut buffer, mut expected) = (vec![0; size], pattern(size));
            for index in 0..messages {
                endpoint.receive(cache, &mut buffer)?;
                stamp(&mut expected, index);
                let ends = |bytes: &[u8]| (bytes[0], bytes[size - 1]);
                ensure!(
                    ends(&buffer) == ends(&expected),
                    "message {index} of {size} bytes is wrong"
                );
            }
            ensure!(buffer == expected, "the last message of {size} bytes is wrong");
            socket.write_all(&[0])?;
        }
    }
    // The queue pair must last until the sender has had the last "done", and hangs up.
    socket.read_to_end(&mut Vec::new())?;
    Ok(())
}

/// A cache, and one that keeps nothing and so registers for each message.
fn caches(domain: &Domain) -> Result<[Cache<Verbs>; 2]> {
    let open = |config| Cache::new(Verbs::new(domain.clone()), config);
    Ok([open(Config::from_env()?)?, open(Config::from_env()?.with_monitors("none")?)?])
}

/// Swaps addresses over the socket, and returns once both queue pairs are ready.
fn connect(domain: &Domain, socket: &mut TcpStream) -> Result<QueuePair> {
    let queue_pair = QueuePair::new(domain)?;
    let mut peer = [0; Address::LEN];
    socket.set_nodelay(true)?;
    socket.write_all(&queue_pair.address().to_bytes())?;
    socket.read_exact(&mut peer).context("the peer sent no address")?;
    queue_pair.connect(Address::from_bytes(peer))?;
    socket.write_all(&[0])?;
    socket.read_exact(&mut [0]).context("the peer could not connect")?;
    Ok(queue_pair)
}

/// From 4 KiB, each four times the one before, to exactly `max`.
fn sizes(max: u32) -> impl Iterator<Item = usize> {
    let max = max as usize;
    iter::successors(Some(4096), |size| Some(size * 4))
        .take_while(move |size| *size < max)
        .chain([max])
}

fn pattern(size: usize) -> Vec<u8> {
    (0..size).map(|at| (at % 251) as u8).collect()
}

/// Tells one message from the next, at a cost that does not grow with its size.
fn stamp(buffer: &mut [u8], index: u32) {
    (buffer[0], buffer[buffer.len() - 1]) = (index as u8, !index as u8);
}
