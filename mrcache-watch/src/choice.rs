//! The value of the `monitors` option. This is the only place that finds a monitor by its name.

use super::catalog::available_monitors;
use monitor_core::Monitor;
use mrcache_process::heap::joined;
use std::fmt;

/// The cargo features that add a monitor, for telling a user which one their build lacks.
const FEATURES: [&str; 5] = ["memhooks", "ucx", "uffd", "cuda", "hip"];
const MOST: usize = 12;

/// The monitors that the user has chosen. Cloning it needs no heap.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// Positions among the available monitors. `auto` has no list, and `none` an empty one.
    named: Option<[Option<usize>; MOST]>,
}

impl Choice {
    /// Reads `auto`, `none`, or names joined by `+`. The error says what is allowed.
    pub fn parse(text: &str) -> Result<Self, impl fmt::Display> {
        if text == "auto" {
            return Ok(Self::default());
        }
        let mut named = [None; MOST];
        for typed in text.split('+').filter(|_| text != "none") {
            let position = position_of(typed);
            match named.iter_mut().find(|place| place.is_none() || **place == position) {
                Some(place) if position.is_some() => *place = position,
                _ => return Err(allowed(typed)),
            }
        }
        Ok(Self { named: Some(named) })
    }

    pub(super) fn is_auto(&self) -> bool {
        self.named.is_none()
    }

    pub(super) fn is_none(&self) -> bool {
        matches!(self.named, Some([None, ..]))
    }

    /// Whether the user has named the monitor at this position among the available ones.
    pub(super) fn names(&self, position: usize) -> bool {
        self.named.is_some_and(|named| named.contains(&Some(position)))
    }

    /// The monitors that the user has named, in the user's order.
    pub(super) fn named(&self) -> impl Iterator<Item = &'static dyn Monitor> + Clone {
        self.named.iter().flatten().filter_map(|position| available_monitors().nth((*position)?))
    }
}

fn position_of(name: &str) -> Option<usize> {
    available_monitors().position(|monitor| monitor.name() == name)
}

fn allowed(refused: &str) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let names = joined(|| available_monitors().map(Monitor::name), ", ");
        write!(f, "`auto`, `none`, or names joined by `+` out of {names}")?;
        match position_of(refused) {
            Some(_) => write!(f, ", at most {MOST} of them"),
            None if FEATURES.contains(&refused) => {
                write!(f, "; this build lacks the cargo feature `{refused}`")
            }
            None => Ok(()),
        }
    })
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_auto() {
            f.write_str("auto")
        } else if self.is_none() {
            f.write_str("none")
        } else {
            joined(|| self.named().map(Monitor::name), "+").fmt(f)
        }
    }
}
