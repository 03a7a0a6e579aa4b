//! The steps that all scenarios share: cache a buffer, change it, and ask for it again.

use crate::monitor_set::MonitorSet;
use crate::outcome::{Attempt, Outcome, Setback, require};
use crate::route::Route;
use crate::span::Span;
use crate::subject::{Backend, Pin, Subject};
use std::io;

/// One scenario's run in one process.
pub(crate) struct Trial {
    /// How to make the call that the scenario is about.
    pub(crate) route: Route,
    /// A race is given longer to show a gap that is known to be there.
    pub(crate) expected: Outcome,
    pub(crate) set: &'static MonitorSet,
    backend: &'static Backend,
    subject: Option<Box<dyn Subject>>,
}

/// A buffer that the cache has been given every chance to keep.
pub(crate) struct Primed<'a> {
    subject: &'a dyn Subject,
    pub(crate) span: Span,
    pub(crate) is_cached: bool,
    /// Shows whether the pages really changed, so that no scenario passes by doing nothing.
    witness: Box<dyn Pin + 'a>,
}

impl Trial {
    pub(crate) fn new(
        backend: &'static Backend,
        set: &'static MonitorSet,
        route: Route,
        expected: Outcome,
    ) -> Self {
        Self { route, expected, set, backend, subject: None }
    }

    /// Opens the cache, after closing any that is open.
    pub(crate) fn open(&mut self) -> Attempt<()> {
        self.close();
        self.subject = Some((self.backend.open)(self.set.options)?);
        Ok(self.route.prepare()?)
    }

    pub(crate) fn close(&mut self) {
        self.subject = None;
    }

    pub(crate) fn subject(&self) -> &dyn Subject {
        self.subject.as_deref().expect("the cache is open")
    }

    /// Requests `span` until a request hits, in a cache that holds nothing else.
    pub(crate) fn prime(&self, span: Span) -> Attempt<Primed<'_>> {
        let subject = self.subject();
        subject.flush()?;
        let witness = subject.witness(span)?;
        let hits = subject.counters().hits;
        let is_cached = || subject.counters().hits > hits;
        let mut refusal = None;
        for _ in (0..4).take_while(|_| !is_cached()) {
            let pin = subject.acquire(span)?;
            require(pin.is_fresh(span), "the first registration works")?;
            refusal = pin.uncached();
        }
        if let Some(why) = refusal.filter(|_| self.expected != Outcome::Uncached) {
            eprintln!("because {}", why.detail());
        }
        Ok(Primed { subject, span, is_cached: is_cached(), witness })
    }

    /// Primes `span`, lets `change` put other pages there, and judges the next request.
    pub(crate) fn judge<T>(&self, span: Span, change: impl FnOnce() -> io::Result<T>) -> Attempt {
        let primed = self.prime(span)?;
        change()?;
        primed.verdict()
    }
}

impl Primed<'_> {
    /// Judges the next request, now that the pages have changed.
    pub(crate) fn verdict(&self) -> Attempt {
        self.verdict_on(&*self.subject.acquire(self.span)?)
    }

    /// As [`verdict`](Self::verdict), on a request that the caller has made.
    pub(crate) fn verdict_on(&self, pin: &dyn Pin) -> Attempt {
        let outcome = self.outcome(pin);
        if self.witness.is_fresh(self.span) {
            require(outcome != Outcome::Stale, "a request for unchanged pages is fresh")?;
            return Err(Setback::Again("the pages did not change"));
        }
        Ok(outcome)
    }

    /// Judges the next request, after something that must leave pinned pages in place.
    pub(crate) fn verdict_unchanged(&self) -> Attempt {
        Ok(self.outcome(&*self.subject.acquire(self.span)?))
    }

    fn outcome(&self, pin: &dyn Pin) -> Outcome {
        match (pin.is_fresh(self.span), self.is_cached) {
            (false, _) => Outcome::Stale,
            (true, true) => Outcome::Fresh,
            (true, false) => Outcome::Uncached,
        }
    }
}
