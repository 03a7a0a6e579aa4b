//! The collective calls that the embedder supplies.

use crate::{Error, ErrorKind};

/// The ranks that share a window. Every rank makes the same calls, with the same lengths.
///
/// An error from the group cannot be agreed on: the rank that sees it rolls back and returns
/// [`ErrorKind::Group`], with its text and `errno`.
/// The group must then fail the others' calls too.
pub trait Group {
    /// The caller's rank, from zero.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Replaces each value with its minimum over all ranks, as `MPI_Allreduce` with `MPI_MIN`.
    fn reduce_min(&self, values: &mut [i64]) -> Result<(), Error>;

    /// Fills `all` with every rank's `mine`, in rank order, as `MPI_Allgather`.
    fn gather(&self, mine: &[u8], all: &mut [u8]) -> Result<(), Error>;
}

pub(crate) fn check_gather(group: &dyn Group, mine: &[u8], all: &[u8]) -> Result<(), Error> {
    if mine.len().checked_mul(group.size()) == Some(all.len()) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Group, "a gather needs room for exactly one part a rank"))
}
