//! Telling host memory from device memory.

use crate::terms::Error;
use mrcache_watch::Location;

/// Says what `addr` points to. It asks the GPU drivers that are compiled in and that the process
/// is using, and starts none. An address that none of them knows is host memory.
pub fn classify(addr: usize) -> Result<Location, Error> {
    mrcache_watch::classify(addr).map_err(Error::of_monitors)
}
