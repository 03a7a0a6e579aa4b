//! Pages that change although no call names their address.

use crate::child::fork;
use crate::outcome::Attempt;
use crate::route::Route;
use crate::span::{Span, checked, memory_file};
use crate::trial::Trial;
use crate::way::{Memory, Sign, Way};
use libc::{MAP_PRIVATE, MAP_SHARED};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const fn way(name: &'static str, what: &'static str, act: fn(&mut Trial) -> Attempt) -> Way {
    Way::new(name, what, act).by_libc().on(Memory::Shmem).sign(Sign::Invisible)
}

pub(super) const WAYS: &[Way] = &[
    way("truncate", "truncation, under a shared mapping", |trial| truncate(trial, MAP_SHARED)),
    way("truncate-private", "truncation, under a private mapping", |trial| {
        truncate(trial, MAP_PRIVATE)
    }),
    way("punch-hole", "a punched hole", |trial| {
        let file = memory_file()?;
        let span = Span::of_file(&file, MAP_SHARED)?;
        trial.judge(span, || punch_hole(&file, span))
    }),
    way("other-process", "a hole that another process punches", |trial| {
        let file = memory_file()?;
        let primed = trial.prime(Span::of_file(&file, MAP_SHARED)?)?;
        fork(trial.route, || Ok(punch_hole(&file, primed.span)?))?.wait()?;
        primed.verdict()
    })
    .after_a_fork(),
    way("shared-anonymous", "`MADV_REMOVE` of shared anonymous memory, by a child", |trial| {
        let flags = MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let primed = trial.prime(Span::vacant_buffer().map(Route::Unheard, flags, None)?)?;
        fork(trial.route, || Ok(primed.span.advise(trial.route, libc::MADV_REMOVE)?))?.wait()?;
        primed.verdict()
    })
    .on(Memory::SharedAnonymous)
    .after_a_fork(),
    way("second-mapping", "`MADV_REMOVE` through a second mapping", |trial| {
        let file = memory_file()?;
        let (span, other) = (Span::of_file(&file, MAP_SHARED)?, Span::of_file(&file, MAP_SHARED)?);
        trial.judge(span, || other.advise(trial.route, libc::MADV_REMOVE))
    }),
];

fn truncate(trial: &Trial, sharing: i32) -> Attempt {
    let file = memory_file()?;
    let span = Span::of_file(&file, sharing)?;
    trial.judge(span, || file.set_len(0).and_then(|()| file.set_len(span.len as u64)))
}

fn punch_hole(file: &File, span: Span) -> io::Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the file is ours.
    checked(unsafe { libc::fallocate(file.as_raw_fd(), mode, 0, span.len as _) }).map(drop)
}
