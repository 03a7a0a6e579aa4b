//! The value of the `monitors` option.

use crate::monitors::{available_monitors, by_name};
use monitor_core::Monitor;
use monitor_core::internal::heap::joined;
use std::fmt;

const FEATURES: [&str; 5] = ["memhooks", "ucx", "uffd", "cuda", "hip"];
const MOST: usize = 12;

/// Cloning it needs no heap.
#[derive(Clone, Debug)]
pub(crate) enum Choice {
    Auto,
    /// No names for `none`.
    Named([Option<&'static str>; MOST]),
}

impl Choice {
    /// The error says what is allowed.
    pub(crate) fn parse(text: &str) -> Result<Self, impl fmt::Display> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        let mut names = [None; MOST];
        for typed in text.split('+').filter(|_| text != "none") {
            let name = by_name(typed).map(Monitor::name);
            match names.iter_mut().find(|place| place.is_none() || **place == name) {
                Some(place) if name.is_some() => *place = name,
                _ => return Err(allowed(typed)),
            }
        }
        Ok(Self::Named(names))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> + Clone {
        let names = if let Self::Named(names) = self { &names[..] } else { &[] };
        names.iter().flatten().copied()
    }
}

fn allowed(refused: &str) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let names = joined(|| available_monitors().map(Monitor::name), ", ");
        write!(f, "`auto`, `none`, or names joined by `+` out of {names}")?;
        match by_name(refused) {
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
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Named([None, ..]) => f.write_str("none"),
            Self::Named(_) => joined(|| self.names(), "+").fmt(f),
        }
    }
}
