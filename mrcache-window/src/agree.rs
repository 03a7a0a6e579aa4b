//! How the ranks reach one outcome.
//!
//! Each prepares alone, and then all vote in one reduction. If any failed, all roll back, and a
//! second reduction carries the lowest such rank's error. Which calls are made depends only on
//! the vote's result, which is the same everywhere, and never on what happened locally.

use crate::error::{REPORT_WORDS, catch};
use crate::{Error, ErrorKind, Group};

/// What a vote is about. Each number stands for the calls that follow it and for their formats,
/// so a release that changes either takes a new number.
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
    let (low_rank, high_rank) = (low as u32 as usize, !high as u32 as usize);
    if low >> 32 != !high >> 32 {
        let (one, other) = (describe(low >> 32), describe(!high >> 32));
        let message = format!("it {one}, while rank {high_rank} {other}");
        return Err(Error::new(ErrorKind::Mismatch, message).on(low_rank));
    }
    if window != !other_window {
        return Err(Error::new(ErrorKind::Mismatch, "the ranks free different windows"));
    }
    if failed == i64::MAX {
        return local;
    }
    let mut report = match &local {
        Err(error) if failed == rank => error.to_report(),
        _ => [i64::MAX; REPORT_WORDS],
    };
    // Roll back first, so that no rank returns while another still pins memory.
    let _ = catch(|| local.map(drop));
    reduce(group, &mut report)?;
    Err(Error::from_report(&report).on(failed as usize))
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
    let failed = |cause| Error::io(ErrorKind::Group, "the group's reduction failed", &cause);
    group.reduce_min(values).map_err(failed)
}
