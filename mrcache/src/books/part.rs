//! How each part of the books finds its own notes on an entry, without knowing the others.

use crate::index::Entry;

/// Notes that are kept beside every entry, and outlast its lives.
pub(crate) trait Part: 'static {
    /// The notes on `entry`.
    fn of(entry: &Entry) -> &'static Self;
}
