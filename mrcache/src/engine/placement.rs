//! The part of a miss that is under the lock: paying a share of the backlog, making room, and
//! publishing a placeholder.

use super::neighbours::ask_for_room;
use super::store::{Stage, Store};
use super::work::Work;
use crate::books::{Draft, Obstacle, Plan, Wish};
use crate::index::Hold;
use crate::terms::{Uncached, UncachedReason};
use std::mem;

const TOO_DEEP: Uncached = UncachedReason::OverLimit.because(
    "the cache is at its limit, and cannot evict from so deep inside its registrar's callbacks",
);
const NO_TABLE: Uncached =
    UncachedReason::OverLimit.because("there is no memory for the cache's table");
const CLOSING: Uncached = UncachedReason::Raced.because("the cache is closing");
const ITSELF: Uncached =
    UncachedReason::Raced.because("the registrar has asked for the pages that it is registering");

/// What came of looking for a place in the table.
pub(super) enum Placement {
    Placed(Draft),
    /// Another thread has just registered what would serve the wish, or is doing so.
    Rival(Hold),
    Denied(&'static Uncached),
}

/// Publishes a placeholder for what it then leaves in `plan`. `is_counted` says whether the request
/// has been counted as a miss.
#[inline(never)]
pub(super) fn place(
    store: &'static Store,
    wish: &Wish<'_>,
    plan: &mut Plan,
    mut may_widen: bool,
    is_counted: &mut bool,
) -> Placement {
    let (mut work, mut may_evict) = (Work::on(store), true);
    work.pay_share();
    let placement = loop {
        // A callback may ask while its cache closes, and nothing would retire the entry then.
        if work.desk().stage == Stage::Closed {
            break Placement::Denied(&CLOSING);
        }
        match work.desk().plan(wish, may_widen, plan) {
            Ok(()) => {}
            Err(Obstacle::Rival(rival)) => break Placement::Rival(rival),
            Err(Obstacle::Itself) => break Placement::Denied(&ITSELF),
        }
        let budget = work.desk().budget();
        let cost = budget.cost_of(wish.range.len(), wish.is_exempt);
        if budget.lack(1, cost).is_some() && mem::take(&mut may_evict) {
            // An entry that could never be kept needs no room, and a merge makes its own. Neither
            // counts against the limits until its release.
            let needs_room = budget.could_keep(cost) && !plan.is_merge();
            if work.is_too_deep() {
                break Placement::Denied(&TOO_DEEP);
            }
            if needs_room {
                make_room(&mut work, store, wish, plan, cost);
                continue;
            }
        }
        match work.desk().begin(store, wish, plan) {
            Ok(Some(draft)) => {
                work.desk().count_miss(is_counted);
                break Placement::Placed(draft);
            }
            Ok(None) => may_widen = false,
            Err(_) => break Placement::Denied(&NO_TABLE),
        }
    };
    work.end();
    placement
}

/// The entries that the new one would replace go first, and then those of the largest cache.
#[inline]
fn make_room(work: &mut Work, store: &'static Store, wish: &Wish<'_>, plan: &Plan, cost: usize) {
    if plan.may_replace(wish) {
        work.desk().make_way(wish, plan);
    } else if work.desk().budget().is_crowded_out(cost) {
        work.unlocked(|| ask_for_room(store, cost));
    }
    work.make_room(wish.range.len(), |books| books.budget().lack(1, cost));
}
