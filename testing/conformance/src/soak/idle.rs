//! A cache that nobody calls, in a process that goes on unmapping.

use super::gauges::{pinned_kib, resident_kib};
use super::pace::{Length, drive};
use super::{check, open};
use crate::outcome::{Attempt, Setback, require};
use crate::route::Route;
use crate::span::Span;
use crate::{MonitorSet, UringJudge};
use mrcache_process::kernel_version;
use std::time::{Duration, Instant};

/// The kernel's count of resident pages is approximate.
const SLACK_KIB: u64 = 512;
const UNPIN_WITHIN: Duration = Duration::from_millis(100);
const SAMPLES: usize = 15;

pub(super) fn run(set: &MonitorSet, length: Length) -> Attempt<String> {
    let (judge, cache) = &open::<UringJudge>(set.options)?;
    let cache_it = |span: Span| {
        let handle = span.with_bytes(|bytes| check(judge, cache, bytes))?;
        require(handle.is_some_and(|handle| handle.uncached().is_none()), "a buffer is cached")
    };

    // Older kernels take a second of their own to unpin, so there the cache's count has to do.
    let pinned = || match kernel_version() >= Some((6, 4)) {
        true => pinned_kib(),
        false => cache.counters().pinned_bytes,
    };
    let mut delays = Vec::new();
    for _ in 0..SAMPLES {
        let (span, before) = (Span::anonymous()?, pinned());
        cache_it(span)?;
        require(pinned() > before, "the buffer is pinned")?;
        span.unmap(Route::Libc)?;
        let freed = Instant::now();
        testkit::eventually("freed memory is unpinned", || pinned() <= before);
        delays.push(freed.elapsed());
    }
    delays.sort();
    // The longest also measures how busy the machine is.
    let (median, longest) = (delays[SAMPLES / 2], delays[SAMPLES - 1]);
    require(median <= UNPIN_WITHIN, &format!("unpinning takes at most 100 ms ({median:?})"))?;

    let (kept, page) = (Span::anonymous()?, Span::vacant(testkit::page_size()));
    cache_it(kept.pages(0, 1))?;
    let unmap_for = |length| {
        drive(1, length, 1, |mut rng| {
            move || {
                if rng.u32(..64) == 0 {
                    // In the cached page's mapping, so that userfaultfd has work too.
                    kept.pages(1, 1).advise(Route::Libc, libc::MADV_DONTNEED)?;
                }
                Ok(page.fill(Route::Libc)?.unmap(Route::Libc)?)
            }
        })
    };
    unmap_for(Length { seconds: 0, rounds: 1 });
    let before = resident_kib();
    let unmaps = unmap_for(length);
    let after = resident_kib();
    let counts = format!(
        "{unmaps} unmaps, resident {before} then {after} KiB; \
         unpinned after {median:.1?} (median), {longest:.1?} (longest)"
    );
    if after > before + SLACK_KIB {
        return Err(Setback::Fail(format!("memory grew: {counts}")));
    }
    Ok(counts)
}
