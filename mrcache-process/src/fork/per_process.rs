//! State that each process builds for itself.

use super::generation::{generation, is_generation};
use super::published::Published;
use crate::os::heap::{self, NoMemory};

/// A value that starts afresh in a forked child. The inherited value is never dropped.
pub struct PerProcess<T>(Published<(u64, T)>);

impl<T> PerProcess<T> {
    /// Makes one that has no value yet.
    #[expect(clippy::new_without_default, reason = "it is made in constants")]
    pub const fn new() -> Self {
        Self(Published::empty())
    }

    /// This process's value, if it has one. Safe on the event path.
    #[inline]
    pub fn peek(&self) -> Option<&T> {
        let (made_in, value) = self.0.get()?;
        is_generation(*made_in).then_some(value)
    }

    /// This process's value, made on first use.
    pub fn get(&self) -> Result<&T, NoMemory>
    where
        T: Default,
    {
        self.get_or(|| Ok(T::default()))
    }

    /// As [`get`](Self::get). Racing callers may each `make` a value, and all but one are dropped.
    pub fn get_or(&self, make: impl FnOnce() -> Result<T, NoMemory>) -> Result<&T, NoMemory> {
        match self.0.get() {
            Some((made_in, value)) if is_generation(*made_in) => Ok(value),
            seen => Ok(&self.0.succeed(seen, heap::boxed((generation(), make()?))?).1),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.peek().is_none() {
            self.0.replace(None);
        }
    }
}
