//! Feeding UCX and libfabric.

use crate::codes::Meaning;

/// This module's codes, which run from -300 to -399.
pub(crate) const MEANINGS: &[Meaning] = &[];
