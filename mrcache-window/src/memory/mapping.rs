//! Memory that shares no page with anything else.

use crate::{Error, ErrorKind};
use mrcache_process::Pages;

/// Maps `len` bytes of zeroes.
pub(crate) fn map(len: usize) -> Result<Pages, Error> {
    let failed =
        |cause| Error::from(cause).within(ErrorKind::System, format_args!("mapping {len} bytes"));
    Pages::new(len).map_err(failed)
}
