//! Pages that are unmapped. The hole is filled unheard, so only the unmapping can give notice.

use super::{HUGETLB, attach_segment, huge_page, no_huge_page};
use crate::outcome::{Attempt, Outcome, Setback, require};
use crate::route::Route;
use crate::span::{PAGES, Span, memory_file};
use crate::trial::Trial;
use crate::way::{Memory, Sign, Way};
use std::io;
use testkit::page_size;

pub(super) const WAYS: &[Way] = &[
    Way::new("munmap", "`munmap`", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || replace(span, trial.route))
    }),
    Way::new("munmap-part", "`munmap` of one byte, and so one page, inside the buffer", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || {
            span.pages(2, 1).with_len(1).unmap(trial.route)?;
            span.pages(2, 1).fill(Route::Unheard)
        })
    }),
    Way::new("munmap-around", "`munmap` of a gigabyte around the buffer", |trial| {
        let around = Span::vacant(1 << 30);
        let span = around.pages(777, PAGES).fill(Route::Unheard)?;
        trial.judge(span, || around.unmap(trial.route).and_then(|()| span.fill(Route::Unheard)))
    }),
    Way::new("munmap-shared", "`munmap` of a shared mapping", |trial| {
        let span = Span::of_file(&memory_file()?, libc::MAP_SHARED)?;
        trial.judge(span, || replace(span, trial.route))
    })
    .on(Memory::Shmem),
    Way::new("munmap-hugetlb", "`munmap` of a hugetlb page", |trial| {
        let (page, span) = huge_page()?;
        let primed = trial.prime(span)?;
        page.unmap(trial.route)?;
        page.map(Route::Unheard, HUGETLB | libc::MAP_FIXED_NOREPLACE, None)
            .map_err(no_huge_page)?;
        primed.verdict()
    })
    .on(Memory::Hugetlb),
    Way::new(
        "munmap-then-libc",
        "an unheard `munmap`, after which libc maps the address",
        |trial| {
            let span = Span::anonymous()?;
            trial.judge(span, || span.unmap(Route::Unheard).and_then(|()| span.fill(trial.route)))
        },
    )
    .by(&[Route::Libc, Route::Syscall]),
    Way::new("held-tail", "`munmap` of an entry's tail while its head is held", freed_tail),
    Way::new("brk", "a shrinking `brk`", shrinking_break),
    Way::new("shmdt", "`shmdt`", |trial| {
        let span = attach_segment(Span::vacant_buffer(), Route::Unheard, 0)?;
        trial.judge(span, || {
            span.call(trial.route, libc::SYS_shmdt, &[])?;
            span.fill(Route::Unheard)
        })
    })
    .on(Memory::SystemV)
    .sign(Sign::CallOnly),
    Way::new("mremap-shrink", "a shrinking `mremap`", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || {
            span.call(trial.route, libc::SYS_mremap, &[page_size(), 0])?;
            span.pages(1, PAGES - 1).fill(Route::Unheard)
        })
    }),
    Way::new("mremap-source", "`mremap`, at its source", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || {
            span.move_to(trial.route, Span::vacant_buffer(), 0)?;
            span.fill(Route::Unheard)
        })
    }),
    Way::new("mremap-grow", "a growing `mremap` that has to move", |trial| {
        let span = Span::anonymous()?;
        span.pages(PAGES + 1, 1).fill(Route::Unheard)?;
        trial.judge(span, || {
            let args = [2 * span.len, libc::MREMAP_MAYMOVE as usize];
            span.call(trial.route, libc::SYS_mremap, &args)?;
            span.fill(Route::Unheard)
        })
    }),
    Way::new("mremap-dontunmap", "`mremap` with `MREMAP_DONTUNMAP`", |trial| {
        let span = Span::anonymous()?;
        let target = Span::vacant_buffer();
        trial.judge(span, || span.move_to(trial.route, target, libc::MREMAP_DONTUNMAP))
    }),
];

fn replace(span: Span, route: Route) -> io::Result<Span> {
    span.unmap(route)?;
    span.fill(Route::Unheard)
}

fn freed_tail(trial: &mut Trial) -> Attempt {
    let span = Span::anonymous()?;
    let (head, tail) = (span.pages(0, 1), span.pages(1, PAGES - 1));
    let primed = trial.prime(span)?;
    let held = trial.subject().acquire(head)?;
    replace(tail, trial.route)?;
    let misses = trial.subject().counters().misses;
    require(trial.subject().acquire(head)?.is_fresh(head), "a new request for the head works")?;
    let registered_afresh = trial.subject().counters().misses > misses;
    let outcome = primed.verdict()?;
    trial.subject().flush()?;
    require(held.is_fresh(head), "the held registration still works")?;
    require(outcome != Outcome::Fresh || registered_afresh, "the whole entry retires")?;
    Ok(outcome)
}

fn shrinking_break(trial: &mut Trial) -> Attempt {
    // SAFETY: growing the break takes nothing from anyone.
    let grow = |bytes: usize| unsafe { libc::sbrk(bytes as isize) } as usize;
    let start = grow((PAGES + 1) * page_size());
    require(start != usize::MAX, "the break can grow")?;
    let end = start + (PAGES + 1) * page_size();
    let span = Span { addr: start.next_multiple_of(page_size()), len: PAGES * page_size() };
    let primed = trial.prime(span)?;
    if grow(0) != end {
        return Err(Setback::Again("the allocator moved the break"));
    }
    // SAFETY: what lies above `span.addr` is ours. The last call only puts libc's record right.
    unsafe {
        trial.route.call(libc::SYS_brk, &[span.addr])?;
        Route::Unheard.call(libc::SYS_brk, &[end])?;
        Route::Libc.call(libc::SYS_brk, &[end])?;
    }
    primed.verdict()
}
