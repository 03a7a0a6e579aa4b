//! Calls that move or drop ordinary pages, and that the monitors trust to leave pinned ones alone.

use crate::outcome::Attempt;
use crate::route::Route;
use crate::span::{HUGE_PAGE, Span, memory_file};
use crate::trial::Trial;
use crate::way::{Memory, Sign, Way};
use std::io;

const MADV_COLLAPSE: i32 = 25;

const fn way(name: &'static str, what: &'static str, act: fn(&mut Trial) -> Attempt) -> Way {
    Way::new(name, what, act).by_libc().sign(Sign::NotNeeded)
}

pub(super) const WAYS: &[Way] = &[
    way("free-pageout", "`MADV_FREE`, then `MADV_PAGEOUT`", |trial| {
        let span = Span::anonymous()?;
        after(trial, span, || {
            span.advise(trial.route, libc::MADV_FREE)?;
            span.advise(trial.route, libc::MADV_PAGEOUT)
        })
    }),
    way("pageout-shared", "`MADV_PAGEOUT` and `MADV_DONTNEED` of a shared mapping", |trial| {
        let span = Span::of_file(&memory_file()?, libc::MAP_SHARED)?;
        after(trial, span, || {
            span.advise(trial.route, libc::MADV_PAGEOUT)?;
            span.advise(trial.route, libc::MADV_DONTNEED)
        })
    })
    .on(Memory::Shmem),
    way("collapse", "`MADV_COLLAPSE`", |trial| {
        let page = Span::vacant(HUGE_PAGE).fill(Route::Unheard)?;
        page.advise(Route::Unheard, libc::MADV_NOHUGEPAGE)?;
        after(trial, page.pages(8, 2), || {
            page.advise(trial.route, libc::MADV_HUGEPAGE)?;
            let _refused = page.advise(trial.route, MADV_COLLAPSE);
            Ok(())
        })
    })
    .since(6, 1),
    way("mprotect", "`mprotect` to no access and back", |trial| {
        let span = Span::anonymous()?;
        let protect = |to: i32| span.call(Route::Syscall, libc::SYS_mprotect, &[to as usize]);
        after(trial, span, || {
            protect(libc::PROT_NONE)?;
            protect(libc::PROT_READ | libc::PROT_WRITE).map(drop)
        })
    })
    .unknown_to_ucx()
    .sign(Sign::NotNeededSince((5, 19))),
];

fn after(trial: &Trial, span: Span, calls: impl FnOnce() -> io::Result<()>) -> Attempt {
    let primed = trial.prime(span)?;
    calls()?;
    primed.verdict_unchanged()
}
