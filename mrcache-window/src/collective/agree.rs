//! How the ranks reach one outcome.
//!
//! Each prepares alone, and then all vote in one reduction. If any failed, all roll back, and a
//! second reduction carries the lowest such rank's error. Which calls are made depends only on
//! the vote's result, which is the same everywhere, and never on what happened locally.

use crate::error::{Report, catch};
use crate::{Error, ErrorKind, Group};

/// What a vote is about. Each number stands for the calls that follow a success and for their
/// formats, so a release that changes either takes a new number. The ballot and the report are
/// common to all, and never change.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Embedder = 1,
    FixedWindow = 2,
    DynamicWindow = 3,
    Free = 4,
    Freed = 5,
    ProcessRead = 6,
}

fn describe(subject: i64) -> &'static str {
    match subject {
        1 => "called `agree`",
        2 => "makes a fixed window",
        3 => "makes a dynamic window",
        4 | 5 => "frees a window",
        6 => "connects a reader",
        _ => "made an unknown call",
    }
}

/// Collective: succeeds if `local` is a success on every rank. Otherwise every rank drops its
/// value and gets the error of the lowest rank that failed, with up to 488 bytes of its text.
///
/// It gives the embedder's own steps, such as making queue pairs, what windows have.
pub fn agree<T>(group: &dyn Group, local: Result<T, Error>) -> Result<T, Error> {
    vote(group, Subject::Embedder, 0, local)
}

/// As [`agree`]. All ranks must also name the same `subject` and `window`.
pub(crate) fn vote<T>(
    group: &dyn Group,
    subject: Subject,
    window: u64,
    local: Result<T, Error>,
) -> Result<T, Error> {
    let rank = group.rank() as i64;
    let failed = if local.is_err() { rank } else { i64::MAX };
    // The minimum of a complement is the complement of the maximum.
    let (call, window) = ((subject as i64) << 32 | rank, window as i64);
    let mut ballot = [failed, call, !call, window, !window];
    reduce(group, &mut ballot)?;
    let [failed, low, high, window, other_window] = ballot;
    let (low_rank, high_rank) = (low as u32 as i64, !high as u32);
    let is_mismatch = low >> 32 != !high >> 32;
    if !is_mismatch && window != !other_window {
        return Err(Error::new(ErrorKind::Mismatch, "the ranks free different windows"));
    }
    if !is_mismatch && failed == i64::MAX {
        return local;
    }
    // One rank words the error, so that it is the same even where there is no memory.
    let culprit = if is_mismatch { low_rank } else { failed };
    let mut report = if is_mismatch && rank == culprit {
        let (one, other) = (describe(low >> 32), describe(!high >> 32));
        let message = format_args!("it {one}, while rank {high_rank} {other}");
        Report::new(Some(&Error::text(ErrorKind::Mismatch, message)))
    } else {
        Report::new(local.as_ref().err().filter(|_| rank == culprit))
    };
    // Roll back first, so that no rank returns while another still pins memory.
    let _ = catch(|| local.map(drop));
    reduce(group, report.words())?;
    Err(report.into_error().on(culprit as usize))
}

/// Waits until every rank has finished with `window`, releases it, and agrees on how that went.
pub(crate) fn free(
    group: &dyn Group,
    window: u64,
    release: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    vote(group, Subject::Free, window, Ok(()))?;
    vote(group, Subject::Freed, window, catch(release))
}

fn reduce(group: &dyn Group, values: &mut [i64]) -> Result<(), Error> {
    let reduced = group.reduce_min(values);
    reduced.map_err(|cause| cause.within(ErrorKind::Group, "the group's reduction failed"))
}
