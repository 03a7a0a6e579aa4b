//! The report for programs: one JSON object on one line, so that processes can share a file.
//!
//! It is written by hand because the usual crates abort when memory runs out. Fields may be added.
//! Renaming or removing one takes a new version, and `mrcache-info --summary` must go on reading the old.

use super::peer::Line;
use super::sys;
use super::totals::Totals;
use mrcache_process::heap::joined;
use mrcache_watch::UncachedReason;
use std::fmt::{self, Display, Write};

const VERSION: u32 = 1;

pub(super) fn report(totals: &Totals, peers: &[Line<'_>]) -> impl Display {
    fmt::from_fn(move |f| {
        let sums = totals.sums();
        let uncached = || {
            UncachedReason::ALL.iter().zip(sums.uncached).map(|(reason, count)| {
                fmt::from_fn(move |f| write!(f, "{}:{count}", string(reason.name())))
            })
        };
        let fields: [(&str, &dyn Display); _] = [
            ("report_version", &VERSION),
            ("program", &string(sys::program_name())),
            ("host", &string(sys::host_name())),
            ("pid", &std::process::id()),
            ("rank", &or_null(sys::rank())),
            (
                "monitors",
                &format_args!("[{}]", joined(|| totals.monitors().iter().map(string), ",")),
            ),
            ("peers", &format_args!("[{}]", joined(|| peers.iter().map(peer), ","))),
            ("hits", &sums.hits),
            ("misses", &sums.misses),
            ("evictions", &sums.evictions),
            ("invalidations", &sums.invalidations),
            ("uncached", &format_args!("{{{}}}", joined(uncached, ","))),
            ("peak_pinned_bytes", &sums.peak_pinned_bytes),
            ("verbs_registrations", &sums.verbs_registrations),
            ("registering_ns", &sums.registering().as_nanos()),
            ("advice", &or_null(totals.advice().map(string))),
        ];
        object(f, &fields).and_then(|()| f.write_char('\n'))
    })
}

fn peer(line: &Line<'_>) -> impl Display {
    fmt::from_fn(move |f| {
        let counts = line.status.counts;
        let fields: [(&str, &dyn Display); _] = [
            ("name", &string(line.name)),
            ("cache", &string(line.cache)),
            ("state", &string(line.status.state.name())),
            ("detail", &string(&line.status.detail)),
            ("hits", &or_null(counts.and_then(|it| it.hits))),
            ("registrations", &or_null(counts.map(|it| it.registrations))),
            ("invalidations", &or_null(counts.map(|it| it.invalidations))),
        ];
        object(f, &fields)
    })
}

fn object(f: &mut fmt::Formatter<'_>, fields: &[(&str, &dyn Display)]) -> fmt::Result {
    for (index, (name, value)) in fields.iter().enumerate() {
        write!(f, "{}\"{name}\":{value}", if index == 0 { '{' } else { ',' })?;
    }
    f.write_char('}')
}

fn or_null(value: Option<impl Display>) -> impl Display {
    fmt::from_fn(move |f| match &value {
        Some(value) => value.fmt(f),
        None => f.write_str("null"),
    })
}

fn string(text: impl Display) -> impl Display {
    struct Escaping<'a, 'b>(&'a mut fmt::Formatter<'b>);
    impl Write for Escaping<'_, '_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().try_for_each(|character| match character {
                '"' | '\\' | '\0'..' ' => write!(self.0, "\\u{:04x}", character as u32),
                _ => self.0.write_char(character),
            })
        }
    }
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        write!(Escaping(f), "{text}")?;
        f.write_char('"')
    })
}
