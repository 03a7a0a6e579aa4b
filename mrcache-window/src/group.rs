//! The collective calls that the embedder supplies.

use std::io;

/// The ranks that share a window. Every rank makes the same calls, with the same lengths.
///
/// An error from the group cannot be agreed on: the rank that sees it rolls back and returns
/// [`ErrorKind::Group`](crate::ErrorKind::Group). The group must then fail the others' calls too.
pub trait Group {
    /// The caller's rank, from zero.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Replaces each value with its minimum over all ranks, as `MPI_Allreduce` with `MPI_MIN`.
    fn reduce_min(&self, values: &mut [i64]) -> io::Result<()>;

    /// Fills `all` with every rank's `mine`, in rank order, as `MPI_Allgather`.
    fn gather(&self, mine: &[u8], all: &mut [u8]) -> io::Result<()>;
}
