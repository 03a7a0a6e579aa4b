//! When a miss takes in the entries that it overlaps.
//!
//! Always merging would register a sliding window again and again, at quadratic cost. So each
//! miss earns credit, and a merge must pay for all of its bytes from the credit of the entries
//! that it replaces. The bytes ever registered therefore stay under five times the bytes of the
//! requests that missed.
//!
//! Where rights nest, a merge unites rights too, but no page may gain a remote right. So a request
//! is extended only by entries with its own remote rights, and takes on other remote rights only
//! from one entry that already has them on all of its pages.

use super::part::Part;
use super::profile::Profile;
use crate::index::{Entry, Table};
use crate::registrar::Request;
use crate::terms::{Access, AccessSet};
use monitor_core::AddrRange;
use mrcache_watch::Check;
use std::cell::Cell;
use std::ptr;

/// How many entries that a request could be merged with are considered.
const CONSIDERED: usize = 16;

/// A request on its way into the cache.
pub(crate) struct Wish<'a> {
    /// It has the caller's own bytes.
    pub(crate) request: &'a Request,
    /// Those bytes, rounded as the registrar is to get them.
    pub(crate) range: AddrRange,
    pub(crate) check: Check,
    /// It is device memory that the kernel does not charge to the lock limit.
    pub(crate) is_exempt: bool,
}

impl Wish<'_> {
    /// What the miss earns. A small one costs more than its bytes, because the call has a price.
    #[inline]
    fn credit(&self) -> usize {
        let len = self.range.len();
        len.saturating_add(len.saturating_mul(3).min(16 << 20))
    }

    /// Tells the request from most others, and has well-mixed bits.
    #[inline]
    pub(super) fn fingerprint(&self) -> u64 {
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let first = self.range.start() as u64 ^ u64::from(self.request.access().bits());
        let mixed = mix(mix(first) ^ self.request.tag());
        mixed ^ mixed >> 32
    }

    /// Whether `entry` is in the same kind of memory, and shares bytes that were really asked for,
    /// not just a boundary page.
    fn is_kin(&self, entry: &Entry) -> bool {
        let profile = Profile::of(entry);
        profile.check() == self.check
            && Credit::of(entry).asked.get().overlaps(self.request.range())
            && profile.request().origin().allocation() == self.request.origin().allocation()
    }
}

/// What to register.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    range: AddrRange,
    access: Access,
    /// The entries that the range or the remote rights come from, where the request lacks them.
    merged: [Option<&'static Entry>; 2],
    /// The bytes of the entries that it replaces.
    replaces: usize,
}

impl Plan {
    /// Registers the request as it is.
    #[inline]
    pub(crate) fn plain(wish: &Wish<'_>) -> Self {
        Self { range: wish.range, access: wish.request.access(), merged: [None; 2], replaces: 0 }
    }

    /// The bytes and the rights.
    #[inline]
    pub(super) fn extent(&self) -> (AddrRange, Access) {
        (self.range, self.access)
    }

    /// Whether it has more bytes or rights than were wished for.
    #[inline]
    pub(crate) fn is_wider_than(&self, wish: &Wish<'_>) -> bool {
        self.range != wish.range || self.access != wish.request.access()
    }

    /// Whether there may be entries that it makes needless.
    #[inline]
    pub(crate) fn may_replace(&self, wish: &Wish<'_>) -> bool {
        self.replaces > 0 || self.is_wider_than(wish)
    }

    /// Whether it rests on entries that must still be live when it is published.
    #[inline]
    pub(crate) fn is_merge(&self) -> bool {
        self.merged[0].is_some()
    }

    pub(super) fn merged(&self) -> [Option<&'static Entry>; 2] {
        self.merged
    }
}

#[derive(Default)]
pub(super) struct Credit {
    /// The smallest range around the bytes that were asked for.
    asked: Cell<AddrRange>,
    /// Bytes that misses have earned here, and that no merge has spent yet.
    bytes: Cell<usize>,
    /// The latest walk that met the entry.
    walk: Cell<u64>,
    /// Whether a wider entry has taken its place, so that it stays only while it is held.
    is_replaced: Cell<bool>,
}

impl Credit {
    #[inline]
    pub(super) fn begin(&self, wish: &Wish<'_>) {
        self.asked.set(wish.request.range());
        self.bytes.set(wish.credit());
        self.is_replaced.set(false);
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.get()
    }

    pub(super) fn mark_replaced(&self) {
        self.is_replaced.set(true);
    }
}

/// The live entries around a request that have its identity.
#[derive(Default)]
struct Surroundings {
    /// An entry or a placeholder that would serve the request.
    rival: Option<&'static Entry>,
    /// The credit and the bytes of those that the request replaces as it is.
    credit: usize,
    replaced: usize,
    /// Those that it could be merged with.
    candidates: [Option<&'static Entry>; CONSIDERED],
    /// The local rights of those that contain it.
    local_rights: Access,
}

pub(super) struct Planner {
    table: &'static Table,
    rights_nest: bool,
    largest: usize,
    walks: u64,
}

impl Planner {
    pub(super) fn new(table: &'static Table) -> Self {
        Self { table, rights_nest: false, largest: usize::MAX, walks: 0 }
    }

    /// Takes the rules of a new cache. No plan is wider than `largest`.
    pub(super) fn open(&mut self, rights_nest: bool, largest: usize) {
        (self.rights_nest, self.largest) = (rights_nest, largest);
    }

    /// The requests that a registration with these rights serves.
    #[inline]
    pub(super) fn served_by(&self, rights: Access) -> AccessSet {
        AccessSet::served_by(rights, self.rights_nest)
    }

    /// Chooses the widest plan that is paid for and that `has_room`, which is given its length and
    /// the bytes that it replaces. The error is an entry or a placeholder that would serve the wish.
    #[inline]
    pub(super) fn plan(
        &mut self,
        wish: &Wish<'_>,
        may_widen: bool,
        has_room: impl Fn(usize, usize) -> bool,
        plan: &mut Plan,
    ) -> Result<(), &'static Entry> {
        *plan = Plan::plain(wish);
        if !self.table.is_clear(wish.range, |entry| entry.state().can_retire()) {
            let around = self.look_around(wish);
            around.rival.map_or(Ok(()), Err)?;
            plan.replaces = around.replaced;
            if may_widen {
                *plan = self.widest(*plan, &around, has_room);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn look_around(&mut self, wish: &Wish<'_>) -> Surroundings {
        let (own, access, identity) = (wish.range, wish.request.access(), wish.request.identity());
        let (served, rights_nest) = (self.served_by(access), self.rights_nest);
        let (mut around, mut count) =
            (Surroundings { credit: wish.credit(), ..Default::default() }, 0);
        self.walk(own, |entry| {
            let (profile, range) = (Profile::of(entry), entry.range());
            if !entry.state().can_retire() || !profile.is(&identity) {
                return;
            }
            let theirs = profile.request();
            if range.contains(wish.request.range())
                && profile.serves(access, &identity)
                && theirs.location() == wish.request.location()
            {
                around.rival = Some(entry);
            } else if !entry.state().is_live() {
            } else if own.contains(range) && served.has(theirs.access()) {
                around.credit = around.credit.saturating_add(Credit::of(entry).bytes.get());
                around.replaced += range.len();
            } else if wish.is_kin(entry) && (rights_nest || theirs.access() == access) {
                if range.contains(own) {
                    around.local_rights |= theirs.access().local();
                }
                let may_take_on = !access.is_remote() && range.contains(own);
                if count < CONSIDERED
                    && (theirs.access().remote() == access.remote() || may_take_on)
                {
                    around.candidates[count] = Some(entry);
                    count += 1;
                }
            }
        });
        around
    }

    #[inline(never)]
    fn widest(
        &self,
        plain: Plan,
        around: &Surroundings,
        has_room: impl Fn(usize, usize) -> bool,
    ) -> Plan {
        let rights = |entry: &Entry| Profile::of(entry).request().access();
        let (own, least) = (plain.range, plain.access | around.local_rights);
        let candidates = || around.candidates.iter().map_while(|entry| *entry);
        let extenders = || candidates().filter(|entry| rights(entry).remote() == least.remote());
        let lefts = extenders().filter(|entry| entry.range().start() < own.start());
        let pairs = lefts.flat_map(|left| {
            let ends = extenders().filter(|entry| entry.range().end() > own.end());
            ends.map(move |right| [Some(left), Some(right)])
        });
        let worth = |plan: &Plan| (plan.range.len(), plan.replaces);
        let mut best = plain;
        for merged in
            [[None; 2]].into_iter().chain(candidates().map(|it| [Some(it), None])).chain(pairs)
        {
            let range = merged.iter().flatten().fold(own, |range, entry| range.hull(entry.range()));
            let access =
                merged.iter().flatten().fold(least, |access, entry| access | rights(entry));
            let (mut plan, mut credit) = (Plan { range, access, merged, ..plain }, around.credit);
            let is_replaced = |entry: &&Entry| {
                range.contains(entry.range()) && self.served_by(access).has(rights(entry))
            };
            for entry in candidates().filter(is_replaced) {
                credit = credit.saturating_add(Credit::of(entry).bytes.get());
                plan.replaces += entry.range().len();
            }
            let is_wider = range != own;
            if worth(&plan) >= worth(&best)
                && range.len() <= credit.min(self.largest)
                && (!is_wider || has_room(range.len(), plan.replaces))
            {
                best = plan;
            }
        }
        best
    }

    /// Gives `retire` each live entry that `new` replaces, and gives `new` what is left of their
    /// credit. Without a `new` the credit is simply spent, so that the next miss does not try
    /// a plan that has failed.
    pub(super) fn absorb(
        &mut self,
        wish: &Wish<'_>,
        plan: &Plan,
        new: Option<&'static Entry>,
        mut retire: impl FnMut(&'static Entry),
    ) {
        let (mut asked, mut credit) = (wish.request.range(), wish.credit());
        let (served, identity) = (self.served_by(plan.access), wish.request.identity());
        self.walk(plan.range, |old| {
            if old.state().is_live()
                && new.is_none_or(|new| !ptr::eq(new, old))
                && plan.range.contains(old.range())
                && Profile::of(old).is(&identity)
                && served.has(Profile::of(old).request().access())
            {
                asked = asked.hull(Credit::of(old).asked.get());
                credit = credit.saturating_add(Credit::of(old).bytes.take());
                retire(old);
            }
        });
        if let Some(new) = new {
            let spent = if plan.range == wish.range { 0 } else { plan.range.len() };
            Credit::of(new).asked.set(asked);
            Credit::of(new).bytes.set(credit.saturating_sub(spent));
        }
    }

    /// Visits once each entry in the table that overlaps `range`.
    fn walk(&mut self, range: AddrRange, mut visit: impl FnMut(&'static Entry)) {
        self.walks += 1;
        self.table.walk(range, |entry| {
            if Credit::of(entry).walk.replace(self.walks) != self.walks
                && entry.range().overlaps(range)
            {
                visit(entry);
            }
        });
    }
}
