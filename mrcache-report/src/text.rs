//! The report's lines. Each starts with the process ID, because many ranks may share one stream.

use super::sys;
use super::totals::Totals;
use mrcache_process::heap::joined;
use mrcache_watch::UncachedReason;
use std::fmt::{self, Arguments, Display};

/// What has become of UCX, libfabric or Open MPI.
pub(super) struct Peer {
    name: String,
    outcome: Box<dyn Display + Send>,
}

impl Peer {
    pub(super) fn new(name: String, outcome: Box<dyn Display + Send>) -> Self {
        Self { name, outcome }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }
}

pub(super) fn report(totals: &Totals, peers: &[Peer]) -> impl Display {
    fmt::from_fn(move |f| {
        let (sums, process) = (totals.sums(), std::process::id());
        let mut line = |text: Arguments<'_>| writeln!(f, "mrcache[{process}] {text}");

        let rank = fmt::from_fn(|f| sys::rank().map_or(Ok(()), |rank| write!(f, ", rank {rank}")));
        line(format_args!("report: {}{rank}, on {}", sys::program_name(), sys::host_name()))?;
        match totals.monitors() {
            [] => line(format_args!("monitors: none")),
            names => line(format_args!("monitors: {}", joined(|| names, ", "))),
        }?;
        if peers.is_empty() {
            line(format_args!("peers: none"))?;
        }
        peers.iter().try_for_each(|it| line(format_args!("{}: {}", it.name, it.outcome)))?;

        line(format_args!(
            "hits: {}, misses: {}, evictions: {}, invalidations: {}",
            sums.hits, sums.misses, sums.evictions, sums.invalidations
        ))?;
        let reasons = fmt::from_fn(|f| {
            let mut counts = UncachedReason::ALL.iter().zip(sums.uncached).filter(|it| it.1 > 0);
            counts.try_for_each(|(reason, count)| write!(f, ", {}: {count}", reason.name()))
        });
        line(format_args!("uncached: {}{reasons}", sums.uncached.iter().sum::<u64>()))?;
        let of_many = fmt::from_fn(|f| match sums.caches {
            0 | 1 => Ok(()),
            caches => write!(f, " in the fullest of {caches} caches"),
        });
        line(format_args!(
            "peak pinned: {} bytes{of_many}, time registering: {:.3} ms",
            sums.peak_pinned_bytes,
            sums.registering.as_secs_f64() * 1e3
        ))?;

        line(format_args!("advice: {}", totals.advice()))
    })
}
