//! Pages that advice drops, while their mapping stays.

use super::huge_page;
use crate::outcome::Attempt;
use crate::route::Route;
use crate::span::{HUGE_PAGE, PAGES, Span, checked, memory_file};
use crate::trial::Trial;
use crate::way::{Memory, Sign, Way};
use libc::{MADV_DONTNEED, MAP_PRIVATE, MAP_SHARED};
use std::fs::File;

const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

const ADVICE: &[Route] =
    &[Route::Libc, Route::Syscall, Route::Inline, Route::Unpatchable, Route::Uring];

pub(super) const WAYS: &[Way] = &[
    Way::new("dontneed", "`MADV_DONTNEED`", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || span.advise(trial.route, MADV_DONTNEED))
    })
    .by(ADVICE),
    Way::new(
        "dontneed-part",
        "`MADV_DONTNEED` of one byte, on a page shared with others",
        |trial| {
            let pages = Span::anonymous()?;
            let span = Span { addr: pages.addr + 1000, len: pages.len - 2000 };
            trial.judge(span, || pages.with_len(1).advise(trial.route, MADV_DONTNEED))
        },
    )
    .by(ADVICE),
    Way::new("dontneed-failing", "`MADV_DONTNEED` that fails at a hole, half done", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || {
            Ok(span.pages(0, PAGES + 1).advise(trial.route, MADV_DONTNEED).is_err())
        })
    })
    .by(ADVICE),
    Way::new("dontneed-locked", "`MADV_DONTNEED_LOCKED`", |trial| {
        let span = Span::anonymous()?;
        span.call(Route::Unheard, libc::SYS_mlock, &[])?;
        trial.judge(span, || span.advise(trial.route, libc::MADV_DONTNEED_LOCKED))
    })
    .by(ADVICE)
    .since(5, 18),
    Way::new("dontneed-thp", "`MADV_DONTNEED` of part of a transparent huge page", |trial| {
        let page = Span::vacant(HUGE_PAGE).fill(Route::Unheard)?;
        page.advise(Route::Unheard, libc::MADV_HUGEPAGE)?;
        trial.judge(page.pages(8, 2), || page.pages(9, 1).advise(trial.route, MADV_DONTNEED))
    })
    .by(ADVICE),
    Way::new("dontneed-hugetlb", "`MADV_DONTNEED` of a hugetlb page", |trial| {
        let (page, span) = huge_page()?;
        trial.judge(span, || page.advise(trial.route, MADV_DONTNEED))
    })
    .by(ADVICE)
    .on(Memory::Hugetlb)
    .since(5, 18),
    Way::new("dontneed-file", "`MADV_DONTNEED` of a private mapping of a file on disk", |trial| {
        let span = Span::of_file(&File::open("/bin/sh")?, MAP_PRIVATE)?;
        trial.judge(span, || span.advise(trial.route, MADV_DONTNEED))
    })
    .by(ADVICE)
    .on(Memory::DiskFile),
    Way::new("remove", "`MADV_REMOVE`", |trial| {
        let span = Span::of_file(&memory_file()?, MAP_SHARED)?;
        trial.judge(span, || span.advise(trial.route, libc::MADV_REMOVE))
    })
    .by(ADVICE)
    .on(Memory::Shmem),
    Way::new("guard", "`MADV_GUARD_INSTALL`", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || {
            span.advise(trial.route, MADV_GUARD_INSTALL)?;
            span.advise(Route::Unheard, MADV_GUARD_REMOVE)
        })
    })
    .by(ADVICE)
    .sign(Sign::CallOnly)
    .since(6, 13),
    Way::new("process-madvise", "`process_madvise` with `MADV_DONTNEED`", advise_by_descriptor)
        .unknown_to_ucx()
        .since(6, 13),
];

fn advise_by_descriptor(trial: &mut Trial) -> Attempt {
    let (other, span) = (Span::anonymous()?, Span::anonymous()?);
    let vector = [other.addr, other.len, span.addr, span.len];
    // SAFETY: the call only opens a descriptor.
    let process = checked(unsafe { libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0) } as _)?;
    let args = [process as usize, vector.as_ptr() as usize, 2, MADV_DONTNEED as usize];
    // SAFETY: the vector names scratch memory.
    trial.judge(span, || unsafe { trial.route.call(libc::SYS_process_madvise, &args) })
}
