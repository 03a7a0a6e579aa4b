//! Caches on a protection domain of libibverbs.

use crate::codes::Meaning;

/// This module's codes, which run from -100 to -199.
pub(crate) const MEANINGS: &[Meaning] = &[];
