//! Four threads that map, acquire, check and unmap, and so keep getting each other's addresses.

use super::pace::{Length, drive};
use super::{check, open};
use crate::outcome::{Attempt, require};
use crate::route::Route;
use crate::span::{ANONYMOUS, Span};
use crate::{MonitorSet, UringJudge};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) fn run(set: &MonitorSet, length: Length, route: Route) -> Attempt<String> {
    let (judge, cache) = &open::<UringJudge>(set.options)?;
    route.prepare()?;
    let cached = &AtomicU64::new(0);
    let rounds = drive(4, length, 1, |_| {
        move || {
            let page = Span { addr: 0, len: testkit::page_size() }.map(route, ANONYMOUS, None)?;
            let handle = page.with_len(64).with_bytes(|bytes| check(judge, cache, bytes))?;
            if handle.is_some_and(|handle| handle.uncached().is_none()) {
                cached.fetch_add(1, Relaxed);
            }
            Ok(page.unmap(route)?)
        }
    });
    let cached = cached.load(Relaxed);
    require(cached > 0, "some requests are cached")?;
    Ok(format!("{rounds} rounds, {cached} of them cached"))
}
