//! Pages that change although no call names their address.

use super::{attach_segment, no_huge_page};
use crate::child::fork;
use crate::outcome::Attempt;
use crate::route::Route;
use crate::span::{HUGE_PAGE, PAGES, Span, checked, memory_file};
use crate::trial::Trial;
use crate::way::{Memory, Sign, Way};
use libc::{MAP_PRIVATE, MAP_SHARED};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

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
    way("system-v", "`MADV_REMOVE` of System V memory, by a child", |trial| {
        let span = Span::vacant_buffer();
        attach_segment(span, Route::Unheard, 0)?;
        let primed = trial.prime(span)?;
        fork(trial.route, || Ok(span.advise(trial.route, libc::MADV_REMOVE)?))?.wait()?;
        primed.verdict()
    })
    .on(Memory::SystemV)
    .after_a_fork(),
    way("hugetlb-file", "a punched hole in a file of hugetlb pages", |trial| {
        // SAFETY: the name is a C string, and the descriptor is new.
        let file = unsafe {
            let flags = libc::MFD_HUGETLB | libc::MFD_HUGE_2MB;
            File::from_raw_fd(checked(libc::memfd_create(c"huge".as_ptr(), flags))?)
        };
        file.set_len(HUGE_PAGE as u64)?;
        let flags = MAP_SHARED | libc::MAP_FIXED_NOREPLACE;
        let span = Span::vacant(HUGE_PAGE).map(Route::Unheard, flags, Some(&file));
        let span = span.map_err(no_huge_page)?;
        trial.judge(span.pages(0, PAGES), || punch_hole(&file, span))
    }),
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
