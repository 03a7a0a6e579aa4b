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

use super::CacheState;
use super::budget::Victims;
use crate::index::Entry;
use crate::record::Credit;
use crate::registrar::Request;
use crate::terms::{Access, AccessSet};
use monitor_core::AddrRange;
use mrcache_watch::Check;
use std::ptr;

/// How many entries that a request could be merged with are considered.
const CONSIDERED: usize = 16;
/// A held entry stays in the table under this many wider ones, so that nesting cannot grow chains.
const DEEPEST_NESTING: u8 = 2;

/// The longest entry on which a request of `len` bytes waits for the registrar, if it has the choice.
#[inline]
pub(crate) fn longest_to_wait_for(len: usize) -> usize {
    len.saturating_mul(16).max(4 << 20)
}

/// What a miss is going to register.
pub(crate) struct Plan<'a> {
    /// It has the caller's own bytes.
    pub(crate) request: &'a Request,
    /// Those bytes, rounded as the registrar is to get them.
    pub(crate) rounded: AddrRange,
    pub(crate) check: Check,
    /// It is device memory that the kernel does not charge to the lock limit.
    pub(crate) is_exempt: bool,
    /// Whether it may take in the bytes and rights of other entries.
    pub(crate) may_merge: bool,
    /// It is for a pool, which gets a registration of its own whatever else is there.
    pub(crate) is_pool: bool,
    /// Requests of its size may be queued behind it, so no merge makes it much longer.
    pub(crate) stays_small: bool,
    /// Its entry is kept beyond the default limit on bytes, for as long as it is in use.
    pub(crate) is_beyond_limit: bool,
    extent: Extent,
}

/// The bytes and rights to register, which a merge makes wider than the request's.
#[derive(Clone, Copy)]
struct Extent {
    range: AddrRange,
    access: Access,
    /// The entries that the range or the remote rights come from, where the request lacks them.
    merged: [Option<&'static Entry>; 2],
    /// The bytes of the entries that it replaces.
    replaces: usize,
}

impl Extent {
    #[inline]
    fn unmerged(range: AddrRange, access: Access) -> Self {
        Self { range, access, merged: [None; 2], replaces: 0 }
    }
}

impl<'a> Plan<'a> {
    /// A plan to register `rounded` and no more.
    #[inline]
    pub(crate) fn new(
        request: &'a Request,
        rounded: AddrRange,
        check: Check,
        is_exempt: bool,
    ) -> Self {
        let extent = Extent::unmerged(rounded, request.access());
        Self {
            request,
            rounded,
            check,
            is_exempt,
            may_merge: true,
            is_pool: false,
            stays_small: false,
            is_beyond_limit: false,
            extent,
        }
    }

    /// Whether it has more bytes or rights than the rounded request.
    #[inline]
    pub(crate) fn is_widened(&self) -> bool {
        self.extent.range != self.rounded || self.extent.access != self.request.access()
    }

    /// The bytes that it registers.
    #[inline]
    pub(crate) fn range(&self) -> AddrRange {
        self.extent.range
    }

    /// Whether there may be entries that it makes needless.
    #[inline]
    pub(crate) fn may_replace(&self) -> bool {
        self.extent.replaces > 0 || self.is_widened()
    }

    /// Whether it rests on entries that must still be live when it is published.
    #[inline]
    pub(crate) fn is_merge(&self) -> bool {
        self.extent.merged[0].is_some()
    }

    pub(super) fn merged(&self) -> [Option<&'static Entry>; 2] {
        self.extent.merged
    }

    /// The rights that it registers.
    #[inline]
    pub(super) fn access(&self) -> Access {
        self.extent.access
    }

    /// Gives the new entry what its miss has earned.
    #[inline]
    pub(super) fn open_credit(&self, credit: &Credit) {
        credit.asked.set(self.request.range());
        credit.bytes.set(self.earned());
        credit.replacements.set(0);
    }

    /// A small miss earns more than its bytes, because the call has a price.
    #[inline]
    fn earned(&self) -> usize {
        let len = self.rounded.len();
        len.saturating_add(len.saturating_mul(3).min(16 << 20))
    }

    /// Tells the request from most others, and has well-mixed bits.
    #[inline]
    pub(super) fn fingerprint(&self) -> u64 {
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let first = self.rounded.start() as u64 ^ u64::from(self.request.access().bits());
        let mixed = mix(mix(first) ^ self.request.tag());
        mixed ^ mixed >> 32
    }

    /// Whether `entry` is in the same kind of memory, and shares bytes that were really asked for,
    /// not just a boundary page.
    fn could_merge_with(&self, entry: &Entry) -> bool {
        let record = entry.record();
        record.check.get() == self.check
            && record.credit.asked.get().overlaps(self.request.range())
            && record.request.get().origin().allocation() == self.request.origin().allocation()
    }
}

/// The live entries around a request that have its identity.
#[derive(Default)]
struct Overlaps {
    /// A live or pending entry that would serve the request.
    existing: Option<&'static Entry>,
    /// The credit and the bytes of those that the request replaces as it is.
    credit: usize,
    replaced: usize,
    /// Those that it could be merged with.
    candidates: [Option<&'static Entry>; CONSIDERED],
    /// The local rights of those that contain it.
    local_rights: Access,
}

fn rights_of(entry: &Entry) -> Access {
    entry.record().request.get().access()
}

impl CacheState {
    /// The requests that a registration with these rights serves.
    #[inline]
    pub(super) fn served_by(&self, rights: Access) -> AccessSet {
        AccessSet::served_by(rights, self.rights_nest)
    }

    /// Gives `plan` the widest extent that is paid for, and for which nothing has to be evicted.
    /// The error is a live or pending entry that would serve the request.
    #[inline]
    pub(super) fn choose_extent(&mut self, plan: &mut Plan<'_>) -> Result<(), &'static Entry> {
        plan.extent = Extent::unmerged(plan.rounded, plan.request.access());
        if !self.index.table().is_clear(plan.rounded, |entry| entry.state().can_retire()) {
            let overlaps = self.find_overlaps(plan);
            overlaps.existing.map_or(Ok(()), Err)?;
            plan.extent.replaces = overlaps.replaced;
            if plan.may_merge && !plan.is_pool && !self.has_exact_ranges {
                plan.extent = self.widest(plan, &overlaps);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn find_overlaps(&mut self, plan: &Plan<'_>) -> Overlaps {
        let (own, access, identity) =
            (plan.rounded, plan.request.access(), plan.request.identity());
        let (served, rights_nest) = (self.served_by(access), self.rights_nest);
        let (mut found, mut count) = (Overlaps { credit: plan.earned(), ..Default::default() }, 0);
        let longest_to_wait_for = longest_to_wait_for(own.len());
        self.walk(own, plan.request.tag(), |state, entry| {
            let (record, range) = (entry.record(), entry.range());
            if !entry.state().can_retire() {
                return;
            }
            let (theirs, is_live) = (record.request.get(), entry.state().is_live());
            let may_replace = is_live && !record.is_pool();
            if !record.has_identity(&identity) {
                if may_replace && plan.request.supersedes(&theirs) {
                    state.replace(entry);
                }
            } else if !plan.is_pool
                && (is_live || range.len() <= longest_to_wait_for)
                && range.contains(plan.request.range())
                && record.serves(access, &identity)
                && record.serves_part(plan.request.range())
                && theirs.location() == plan.request.location()
            {
                found.existing = Some(entry);
            } else if !may_replace {
            } else if own.contains(range) && served.has(theirs.access()) {
                found.credit = found.credit.saturating_add(record.credit.bytes.get());
                found.replaced += range.len();
            } else if plan.could_merge_with(entry) && (rights_nest || theirs.access() == access) {
                if range.contains(own) {
                    found.local_rights |= theirs.access().local();
                }
                let may_take_on = !access.is_remote() && range.contains(own);
                if count < CONSIDERED
                    && (theirs.access().remote() == access.remote() || may_take_on)
                {
                    found.candidates[count] = Some(entry);
                    count += 1;
                }
            }
        });
        found
    }

    #[inline(never)]
    fn widest(&self, plan: &Plan<'_>, overlaps: &Overlaps) -> Extent {
        let (unmerged, own) = (plan.extent, plan.rounded);
        let least = unmerged.access | overlaps.local_rights;
        let candidates = || overlaps.candidates.iter().map_while(|entry| *entry);
        let extenders = || candidates().filter(|entry| rights_of(entry).remote() == least.remote());
        let lefts = extenders().filter(|entry| entry.range().start() < own.start());
        let pairs = lefts.flat_map(|left| {
            let ends = extenders().filter(|entry| entry.range().end() > own.end());
            ends.map(move |right| [Some(left), Some(right)])
        });
        let worth = |extent: &Extent| (extent.range.len(), extent.replaces);
        let has_room = |&Extent { range, replaces, .. }: &Extent| {
            let cost_of = |len: usize| self.budget.cost_of(len, plan.is_exempt);
            self.budget.may_widen_beyond_limit(cost_of(own.len()), cost_of(range.len()))
                || self.budget.could_keep(cost_of(range.len()))
                    && self.budget.lack(1, cost_of(range.len().saturating_sub(replaces)))
                        != Some(Victims::Bytes)
        };
        let mut best = unmerged;
        for merged in
            [[None; 2]].into_iter().chain(candidates().map(|it| [Some(it), None])).chain(pairs)
        {
            let range = merged.iter().flatten().fold(own, |range, entry| range.hull(entry.range()));
            let access =
                merged.iter().flatten().fold(least, |access, entry| access | rights_of(entry));
            let (mut extent, mut credit) =
                (Extent { range, access, merged, ..unmerged }, overlaps.credit);
            let is_replaced = |entry: &&Entry| {
                range.contains(entry.range()) && self.served_by(access).has(rights_of(entry))
            };
            for entry in candidates().filter(is_replaced) {
                credit = credit.saturating_add(entry.record().credit.bytes.get());
                extent.replaces += entry.len();
            }
            if worth(&extent) >= worth(&best)
                && range.len() <= credit.min(self.largest)
                && (!plan.stays_small || range.len() <= longest_to_wait_for(own.len()))
                && (range == own || has_room(&extent))
            {
                best = extent;
            }
        }
        best
    }

    /// Retires the live entries that `plan` makes needless, and gives what is left of their credit
    /// to its `new` entry. There is none yet if the cache has no room for both.
    pub(crate) fn replace_covered(&mut self, plan: &Plan<'_>, new: Option<&'static Entry>) {
        self.scanner.peek();
        let (asked, credit) = self.take_credit(plan, new, Self::replace);
        if let Some(new) = new {
            let is_wider = plan.extent.range != plan.rounded;
            let spent = if is_wider { plan.extent.range.len() } else { 0 };
            new.record().credit.asked.set(asked);
            new.record().credit.bytes.set(credit.saturating_sub(spent));
            self.counters.merges += u64::from(is_wider);
        }
    }

    /// Spends the credit for a merge that the registrar has refused, so that no miss tries it again.
    pub(crate) fn forfeit_credit(&mut self, plan: &Plan<'_>) {
        self.take_credit(plan, None, |_, _| {});
    }

    /// Takes the credit of each live entry that `plan` covers, but for `new`, and then visits it.
    /// Returns the hull of the bytes that were asked for, and the sum of the credit.
    fn take_credit(
        &mut self,
        plan: &Plan<'_>,
        new: Option<&'static Entry>,
        visit: impl Fn(&mut Self, &'static Entry),
    ) -> (AddrRange, usize) {
        let (mut asked, mut credit) = (plan.request.range(), plan.earned());
        let (served, identity) = (self.served_by(plan.extent.access), plan.request.identity());
        self.walk(plan.extent.range, plan.request.tag(), |state, old| {
            if old.state().is_live()
                && !old.record().is_pool()
                && new.is_none_or(|new| !ptr::eq(new, old))
                && plan.extent.range.contains(old.range())
                && old.record().has_identity(&identity)
                && served.has(rights_of(old))
            {
                asked = asked.hull(old.record().credit.asked.get());
                credit = credit.saturating_add(old.record().credit.bytes.take());
                visit(state, old);
            }
        });
        (asked, credit)
    }

    /// Retires an entry whose place a newer one takes. One that is known to be held goes on serving
    /// requests until its release, because the newer one may be evicted before then.
    pub(super) fn replace(&mut self, old: &'static Entry) {
        let replacements = &old.record().credit.replacements;
        replacements.set(replacements.get().saturating_add(1));
        if replacements.get() <= DEEPEST_NESTING && self.scanner.is_known_held(old) {
            self.set_aside(old);
        } else {
            self.index.retire(old, old.range());
        }
    }

    /// Visits once each entry with this tag that overlaps `range`, and perhaps others there.
    /// `visit` leaves the table alone.
    fn walk(
        &mut self,
        range: AddrRange,
        tag: u64,
        mut visit: impl FnMut(&mut Self, &'static Entry),
    ) {
        self.walks += 1;
        self.index.table().walk_tag(range, tag, |entry| {
            if entry.record().credit.walk.replace(self.walks) != self.walks
                && entry.range().overlaps(range)
            {
                visit(self, entry);
            }
        });
    }
}
