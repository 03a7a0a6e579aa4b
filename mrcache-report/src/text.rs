//! The report for people. Each line starts with the process ID, because many ranks may share one stream.

use super::peer::Line;
use super::sys;
use super::totals::Totals;
use mrcache_process::heap::joined;
use mrcache_watch::UncachedReason;
use std::fmt::{self, Arguments, Display};

pub(super) fn report(totals: &Totals, peers: &[Line<'_>]) -> impl Display {
    fmt::from_fn(move |f| {
        let (sums, process) = (totals.sums(), std::process::id());
        let mut line = |text: Arguments<'_>| writeln!(f, "mrcache[{process}] {text}");

        let rank = fmt::from_fn(|f| sys::rank().map_or(Ok(()), |rank| write!(f, ", rank {rank}")));
        line(format_args!("report: {}{rank}, on {}", sys::program_name(), sys::host_name()))?;
        if peers.is_empty() && totals.is_empty() {
            return line(format_args!("peers: none; the program used no cache that we know of"));
        }
        if !totals.monitors().is_empty() {
            line(format_args!("monitors: {}", joined(|| totals.monitors(), ", ")))?;
        }
        peers.iter().try_for_each(|peer| line(format_args!("{peer}")))?;

        // A sum would pass for all the hits, although those of UCX are missing.
        let hides_hits = |peer: &Line<'_>| peer.status.counts.is_some_and(|it| it.hits.is_none());
        let hits = fmt::from_fn(|f| match (sums.hits, peers.iter().any(hides_hits)) {
            (0, true) => f.write_str("not counted"),
            (hits, true) => write!(f, "at least {hits}"),
            (hits, false) => write!(f, "{hits}"),
        });
        line(format_args!(
            "hits: {hits}, misses: {}, evictions: {}, invalidations: {}",
            sums.misses, sums.evictions, sums.invalidations
        ))?;

        let reasons = || UncachedReason::ALL.iter().copied().zip(sums.uncached);
        let unwanted = || reasons().filter(|it| it.0 != UncachedReason::Requested && it.1 > 0);
        let details = fmt::from_fn(|f| {
            unwanted().try_for_each(|(reason, count)| write!(f, ", {}: {count}", reason.name()))?;
            match sums.uncached[UncachedReason::Requested as usize] {
                0 => Ok(()),
                count => write!(f, ", apart from {count} that the caller did not want kept"),
            }
        });
        line(format_args!("uncached: {}{details}", unwanted().map(|it| it.1).sum::<u64>()))?;

        let peak = sums.peak_pinned_bytes;
        let peak = fmt::from_fn(|f| match sums.caches {
            0 => Ok(()),
            1 => write!(f, "peak pinned: {peak} bytes, "),
            caches => write!(f, "peak pinned: {peak} bytes in the fullest of {caches} caches, "),
        });
        let verbs = fmt::from_fn(|f| match sums.verbs_registrations {
            0 => Ok(()),
            count => write!(f, "verbs registrations: {count}, "),
        });
        let milliseconds = sums.registering().as_secs_f64() * 1e3;
        line(format_args!("{peak}{verbs}time registering: {milliseconds:.3} ms"))?;

        line(format_args!("advice: {}", totals.advice().unwrap_or(&"none")))
    })
}
