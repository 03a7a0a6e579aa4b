//! A cache and its judge, with their types erased so that a scenario is a plain function.

use crate::outcome::{Attempt, Setback};
use crate::span::Span;
use crate::{Judge, UringJudge, VerbsJudge, judge};
use mrcache::{Access, Cache, Config, Counters, Error, Handle, Registrar, Request, Uncached};

/// A registrar that scenarios can run on.
#[derive(Debug)]
pub struct Backend {
    /// Its name in filters and in the grid.
    pub name: &'static str,
    pub(crate) open: fn(&str) -> Attempt<Box<dyn Subject>>,
}

/// Every registrar that has a judge.
pub const BACKENDS: &[Backend] = &[
    Backend { name: "uring", open: open::<UringJudge> },
    Backend { name: "verbs", open: open::<VerbsJudge> },
];

pub(crate) trait Subject: Send + Sync {
    /// A pin from the cache.
    fn acquire(&self, span: Span) -> Result<Box<dyn Pin + '_>, Error>;
    /// A pin straight from the registrar, which nothing ever refreshes.
    fn witness(&self, span: Span) -> Attempt<Box<dyn Pin + '_>>;
    fn flush(&self) -> Result<(), Error>;
    fn counters(&self) -> Counters;
}

pub(crate) trait Pin: Send + Sync {
    /// Overwrites `span`, and says whether the device sees that.
    fn is_fresh(&self, span: Span) -> bool;

    fn is_retired(&self) -> bool {
        false
    }

    fn uncached(&self) -> Option<Uncached> {
        None
    }
}

struct Judged<J: Judge> {
    cache: Cache<J::Registrar>,
    judge: J,
}

fn open<J: Judge>(options: &str) -> Attempt<Box<dyn Subject>> {
    let (judge, registrar) = J::open().map_err(Setback::Skip)?;
    // Otherwise a fork would empty the cache, and hide what a monitor has missed.
    let config = Config::default().with_options("fork=keep")?;
    let cache = Cache::new(registrar, config.with_options(options)?)?;
    Ok(Box::new(Judged { cache, judge }))
}

impl<J: Judge> Subject for Judged<J> {
    fn acquire(&self, span: Span) -> Result<Box<dyn Pin + '_>, Error> {
        let handle = self.cache.acquire_addr(span.addr, span.len, Access::LOCAL_WRITE)?;
        Ok(Box::new(Lent(self, handle)))
    }

    fn witness(&self, span: Span) -> Attempt<Box<dyn Pin + '_>> {
        let key = self.cache.registrar().register(&Request::new(span.range(), Access::LOCAL_WRITE));
        Ok(Box::new(Witness(self, Some(key.map_err(|why| Setback::Fail(why.to_string()))?))))
    }

    fn flush(&self) -> Result<(), Error> {
        self.cache.flush()
    }

    fn counters(&self) -> Counters {
        self.cache.counters()
    }
}

struct Lent<'a, J: Judge>(&'a Judged<J>, Handle<J::Registrar>);

impl<J: Judge> Pin for Lent<'_, J> {
    fn is_fresh(&self, span: Span) -> bool {
        let Self(Judged { cache, judge }, handle) = self;
        span.with_bytes(|bytes| judge::sees_new_bytes(judge, cache.registrar(), handle, bytes))
    }

    fn is_retired(&self) -> bool {
        self.1.is_retired()
    }

    fn uncached(&self) -> Option<Uncached> {
        self.1.uncached()
    }
}

struct Witness<'a, J: Judge>(&'a Judged<J>, Option<<J::Registrar as Registrar>::Key>);

impl<J: Judge> Pin for Witness<'_, J> {
    fn is_fresh(&self, span: Span) -> bool {
        let Self(Judged { cache, judge }, key) = self;
        let key = key.as_ref().expect("only `drop` takes it");
        span.with_bytes(|bytes| judge::key_sees_new_bytes(judge, cache.registrar(), key, bytes))
    }
}

impl<J: Judge> Drop for Witness<'_, J> {
    fn drop(&mut self) {
        if let Some(key) = self.1.take() {
            self.0.cache.registrar().deregister(key).expect("the witness is deregistered");
        }
    }
}
