//! Collective and dynamic windows.

use crate::codes::Meaning;

/// This module's codes, which run from -200 to -299.
pub(crate) const MEANINGS: &[Meaning] = &[];
