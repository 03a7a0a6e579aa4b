//! Pages that another mapping replaces in one step.

use super::{HUGETLB, attach_segment, huge_page, no_huge_page};
use crate::span::{ANONYMOUS, PAGES, Span, memory_file};
use crate::way::{Memory, Sign, Way};
use libc::{MAP_FIXED, MAP_SHARED};
use testkit::page_size;

pub(super) const WAYS: &[Way] = &[
    Way::new("map-fixed", "`MAP_FIXED` over the last page", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || span.pages(PAGES - 1, 1).map(trial.route, ANONYMOUS | MAP_FIXED, None))
    }),
    Way::new("map-fixed-file", "`MAP_FIXED` of a file", |trial| {
        let (span, file) = (Span::anonymous()?, memory_file()?);
        trial.judge(span, || span.map(trial.route, MAP_SHARED | MAP_FIXED, Some(&file)))
    }),
    Way::new("map-fixed-hugetlb", "`MAP_FIXED` whose length is rounded to a huge page", |trial| {
        let (page, span) = huge_page()?;
        let primed = trial.prime(span)?;
        let short = page.with_len(page_size());
        short.map(trial.route, HUGETLB | MAP_FIXED, None).map_err(no_huge_page)?;
        primed.verdict()
    })
    .on(Memory::Hugetlb),
    Way::new("mremap-target", "`mremap`, at its target", |trial| {
        let (span, other) = (Span::anonymous()?, Span::anonymous()?);
        trial.judge(span, || other.move_to(trial.route, span, 0))
    }),
    Way::new("mremap-duplicate", "`mremap` of length 0, which copies a shared mapping", |trial| {
        let (span, other) = (Span::anonymous()?, Span::of_file(&memory_file()?, MAP_SHARED)?);
        trial.judge(span, || other.with_len(0).move_to(trial.route, span, 0))
    }),
    Way::new("shm-remap", "`shmat` with `SHM_REMAP`", |trial| {
        let span = Span::anonymous()?;
        trial.judge(span, || attach_segment(span, trial.route, libc::SHM_REMAP))
    })
    .sign(Sign::Replaced),
    Way::new("remap-file-pages", "`remap_file_pages`", |trial| {
        let span = Span::of_file(&memory_file()?, MAP_SHARED)?;
        trial.judge(span, || span.call(trial.route, libc::SYS_remap_file_pages, &[0, PAGES, 0]))
    })
    .on(Memory::Shmem)
    .unknown_to_ucx()
    .sign(Sign::Replaced),
];
