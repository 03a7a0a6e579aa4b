//! Collective and dynamic windows over mrcache.
