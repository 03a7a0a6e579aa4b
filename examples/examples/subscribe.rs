//! Hears that a buffer has been unmapped, with no cache at all.

use monitor_core::{AddrRange, Refusal, Role, subscribe};
use std::error::Error;
use std::sync::mpsc;
use std::time::Duration;

fn main() -> Result<(), Box<dyn Error>> {
    let monitor = [monitor_memhooks::MONITOR, monitor_uffd::MONITOR]
        .into_iter()
        .find(|monitor| monitor.start().inspect_err(|why| eprintln!("{why}")).is_ok())
        .ok_or(Refusal::new("no monitor can run here"))?;

    // malloc gives a block of this size a mapping of its own, and unmaps it when it is freed.
    let buffer = vec![0_u8; 64 << 20];
    let range = AddrRange::of(&buffer);

    // Subscribing chooses what we hear of; watching is the monitor's promise to see it.
    let (sender, events) = mpsc::channel();
    let _subscription = subscribe(range, move |event| {
        // This runs on the dispatch thread, where it may do anything.
        let _ = sender.send(event);
    })?;
    monitor.watch(range, Role::Sole)?;

    println!("`{}` watches {range}", monitor.name());
    drop(buffer);
    let event = events.recv_timeout(Duration::from_secs(30))?;
    println!("{:?}: {}", event.cause(), event.range());
    assert!(event.range().contains(range));
    Ok(())
}
