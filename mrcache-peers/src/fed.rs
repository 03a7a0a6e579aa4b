//! What the feeds share: each lasts as long as the process, and there is one for each copy of a peer.

use monitor_core::Refusal;
use mrcache_process::Published;
use mrcache_process::heap::{self, NoMemory};
use std::{io, iter};

/// A list that only grows. Reading it takes no lock, so a forked child can do so too.
pub(crate) struct Fed<T>(Published<Place<T>>);

/// A value with the memory to list it, so that listing cannot fail once a peer relies on it.
pub(crate) struct Place<T> {
    value: T,
    rest: Fed<T>,
}

impl<T> Fed<T> {
    pub(crate) const fn new() -> Self {
        Self(Published::empty())
    }

    pub(crate) fn place(value: T) -> Result<Box<Place<T>>, NoMemory> {
        heap::boxed(Place { value, rest: Self::new() })
    }

    /// Of two calls that race, one may lose its value.
    pub(crate) fn add(&self, place: Box<Place<T>>) {
        self.places().last().map_or(self, |last| &last.rest).0.get_or_set(place);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.places().map(|place| &place.value)
    }

    fn places(&self) -> impl Iterator<Item = &Place<T>> {
        iter::successors(self.0.get(), |place| place.rest.0.get())
    }
}

pub(crate) fn not_subscribed(error: io::Error) -> Refusal {
    Refusal::new(heap::text(format_args!("cannot subscribe to events: {}", heap::shown(&error))))
}
