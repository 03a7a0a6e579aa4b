//! Which seat is the calling thread's: a hash table whose key is the thread pointer.

use super::seat::{OwnSeat, Seat};
use crate::base::sync::{PROBES, SEAT_BITS};
use mrcache_process::this_thread;
use std::ops::Range;

pub(super) const SEATS: usize = (1 << SEAT_BITS) + PROBES - 1;

/// Only the pages of the seats in use are ever touched.
pub(crate) struct Seats([Seat; SEATS]);

impl Default for Seats {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Seat::default()))
    }
}

impl Seats {
    /// The numbers of the seats that a thread may take, from its first choice on.
    #[inline(always)]
    pub(super) fn choices(thread: usize) -> Range<usize> {
        let first = ((thread as u32).wrapping_mul(0x9E37_79B1) as usize) >> (32 - SEAT_BITS);
        first..first + PROBES
    }

    #[inline(always)]
    pub(super) fn at(&'static self, number: usize) -> &'static Seat {
        &self.0[number]
    }

    /// The thread's seat, in the usual case that it has its first choice.
    #[inline(always)]
    pub(super) fn first_choice(&'static self) -> Option<OwnSeat> {
        let thread = this_thread();
        self.at(Self::choices(thread).start).as_owned_by(thread)
    }

    /// The thread's seat, and its number.
    #[inline]
    pub(super) fn numbered(&'static self) -> Option<(usize, OwnSeat)> {
        let thread = this_thread();
        Self::choices(thread).find_map(|at| Some((at, self.at(at).as_owned_by(thread)?)))
    }

    /// The thread's seat, if it has one.
    #[inline]
    pub(crate) fn own(&'static self) -> Option<OwnSeat> {
        self.numbered().map(|(_, seat)| seat)
    }

    /// The number of a seat that the thread could take.
    pub(crate) fn vacancy(&'static self) -> Option<usize> {
        Self::choices(this_thread()).find(|at| self.at(*at).owner() == 0)
    }
}
