//! Sends and receives through the `sideway` binding, under tokio, with no copy and no registration
//! but the first. A queue pair talks to itself, on the first RDMA device.
//!
//! ```sh
//! cargo run --example sideway_tokio --features sideway
//! ```

mod connection;

use anyhow::{Result, ensure};
use bytes::Bytes;
use connection::Connection;
use std::time::Duration;
use tokio::time::timeout;

const LEN: usize = 16 << 10;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let connection = Connection::to_itself()?;
    tokio::select! {
        failure = connection.poll_completions() => Err(failure.into()),
        outcome = timeout(Duration::from_secs(60), exchange(&connection)) => outcome?,
    }
}

async fn exchange(connection: &Connection) -> Result<()> {
    let (message, mut inbox) = (Bytes::from(vec![7; LEN]), Vec::with_capacity(LEN));
    for _ in 0..20 {
        (inbox, ()) =
            tokio::try_join!(connection.receive(inbox), connection.send(message.clone()))?;
        ensure!(inbox == message, "the message has changed on its way");
        inbox.clear();
    }
    let counters = connection.cache().counters();
    println!("20 messages: {} registrations, {} hits", counters.misses, counters.hits);
    ensure!(counters.misses <= 2, "the buffers were not cached");

    // The receive is given up, but it stays posted, and takes the next message.
    let cancelled = timeout(Duration::from_millis(10), connection.receive(inbox)).await;
    ensure!(cancelled.is_err(), "the receive has ended, though nothing was sent: {cancelled:?}");
    let bystander = vec![1_u8; LEN];
    connection.send(message).await?;
    ensure!(bystander == [1; LEN], "a late message has overwritten another buffer");
    println!("a cancelled receive has harmed nothing");
    Ok(())
}
