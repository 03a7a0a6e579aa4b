//! What a miss on device memory does besides.
//!
//! A program sends many slices of one allocation, so the miss first offers the registrar all of it.
//! Nothing is evicted for that, and if there is no room the miss goes on as any other does.
//!
//! Mapped memory depends on the route. A dma-buf keeps its pages when a mapping goes, so one
//! registration takes in the neighbouring mappings, and a hit asks only about its own. A peer-memory
//! module revokes a whole registration when any part of it is unmapped, even in mid-transfer. So
//! there a registration has only the mappings that its request touches, and serves only requests
//! that touch them all.

use super::instance::Instance;
use super::miss::Miss;
use super::release::release;
use crate::index::{Entry, Hold};
use crate::policy::Victims;
use crate::registrar::Request;
use crate::terms::{Error, ErrorKind};
use monitor_core::{AddrRange, MemoryKind};
use mrcache_watch::Place;

impl Instance {
    #[inline]
    pub(super) fn refuse_if_managed(
        &self,
        asked: AddrRange,
        kind: MemoryKind,
    ) -> Result<(), Error> {
        if kind == MemoryKind::Managed && !self.declared.takes_managed_memory() {
            let text = "managed memory migrates, and the registrar does not declare that it can \
                        follow; use device or pinned host memory";
            return Err(Error::new(ErrorKind::ManagedMemory, text).on(asked));
        }
        Ok(())
    }

    /// Readies the entry of a new registration of device memory for its hits. Returns `false` if
    /// one of its mappings has been replaced meanwhile.
    #[inline(never)]
    pub(super) fn finish_on_device(&self, entry: &Entry, request: &Request) -> bool {
        if !self.registrar.uses_only_dmabufs()
            && let Some(span) = request.origin().span_of_mappings()
        {
            entry.record().serve_only_around(span);
        }
        request.origin().is_intact()
    }

    /// Whether `len` more bytes of this memory can be kept with nothing evicted for them.
    fn has_room(&self, request: &Request, len: usize) -> bool {
        let is_exempt = !self.is_locked(request);
        let state = self.store.lock();
        let cost = state.budget.cost_of(len, is_exempt);
        len <= self.declared.largest()
            && state.budget.could_keep(cost)
            && state.budget.lack(1, cost) != Some(Victims::Bytes)
    }

    /// Whether an entry that suits `request` has all of `mapping`. Leaving such mappings out keeps
    /// a run that grows from being registered again and again.
    fn has_entry_for(&self, request: &Request, mapping: AddrRange) -> bool {
        let (access, identity) = (request.access(), request.identity());
        let suits = |entry: &Entry| entry.record().serves(access, &identity);
        let hold = self.index().hold(None, mapping, (request.tag(), access), suits, release);
        hold.map(release).is_some()
    }
}

impl Miss<'_> {
    /// Registers the run of mappings around the request, or else its allocation, if that is allowed
    /// and there is room.
    #[inline(never)]
    pub(super) fn register_whole(&mut self, place: &Place) -> Option<Hold> {
        let (cache, request) = (self.cache, self.request);
        let own = place.watched_allocation()?;
        if self.uncached.is_some()
            || request.has_dmabuf()
            || self.options.is_pool
            || cache.declared.has_exact_ranges()
            || !cache.whole_allocations.covers(request.access())
            || !cache.has_room(request, own.len())
        {
            return None;
        }
        let wants = |next, len| !cache.has_entry_for(request, next) && cache.has_room(request, len);
        let [for_runs, for_allocations] = &cache.backoffs;
        // How long a run is can only be learned by many calls, so all count as equally long.
        if cache.registrar.uses_only_dmabufs()
            && for_runs.allows(0)
            && let Some(run) = place.with_neighbours(wants)
        {
            let hold = self.offer(&run);
            for_runs.note(0, hold.is_some());
            match hold {
                Some(hold) if cache.registrar.uses_only_dmabufs() => return Some(hold),
                // The registrar has only now found that it must take the other route.
                Some(hold) => {
                    cache.store.retire(hold.entry());
                    release(hold);
                }
                None => {}
            }
        }
        if request.range().to_pages().contains(own) || !for_allocations.allows(own.len()) {
            return None;
        }
        let hold = self.offer(place);
        for_allocations.note(own.len(), hold.is_some());
        hold
    }

    /// Tries to register all that is watched at `place`. A failure leaves no trace in the miss.
    fn offer(&mut self, place: &Place) -> Option<Hold> {
        let request = self.request.with_origin(*place.origin());
        let mut offer = Miss::new(self.cache, &request, self.options, None);
        offer.is_counted = self.is_counted;
        let hold = offer.register_if_room(place, place.watched_allocation()?);
        self.is_counted = offer.is_counted;
        hold
    }
}
