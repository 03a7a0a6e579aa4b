//! A group whose ranks are threads.

use crate::{Error, ErrorKind, Group};
use mrcache_process::heap;
use parking_lot::{Condvar, Mutex};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// One rank of a group inside one process, for tests and for jobs of a single rank.
///
/// Once a rank is dropped, as when its thread panics, the others' calls fail instead of waiting.
pub struct ThreadGroup {
    rank: usize,
    size: usize,
    shared: Arc<(Mutex<Meeting>, Condvar)>,
}

#[derive(Default)]
struct Meeting {
    arrived: usize,
    round: usize,
    /// The length of the call that the first rank to arrive is making.
    len: usize,
    /// The minima of the even rounds and of the odd ones. Two are enough, because no round can end
    /// before every rank has read the one before.
    least: [Vec<i64>; 2],
    is_broken: bool,
}

/// How many values one round carries. A longer call takes several, so that none allocates.
fn round_len(size: usize) -> usize {
    size.saturating_mul(32).max(128)
}

impl ThreadGroup {
    /// The ranks of a new group, in order. Give each to a thread.
    pub fn ranks(size: usize) -> Result<Vec<Self>, Error> {
        let room = || heap::filled(0, round_len(size));
        let meeting = Meeting { least: [room()?, room()?], ..Meeting::default() };
        let shared = Arc::new((Mutex::new(meeting), Condvar::new()));
        Ok(heap::collect((0..size).map(|rank| Self { rank, size, shared: shared.clone() }))?)
    }

    /// Replaces each value with its minimum. This rank has a say only in those at `mine`.
    fn meet<T>(&self, values: &mut [T], mine: Range<usize>) -> Result<(), Error>
    where
        T: Copy + Into<i64> + TryFrom<i64>,
    {
        let ((meeting, changed), len) = (&*self.shared, values.len());
        let mut meeting = meeting.lock();
        for first in (0..len.max(1)).step_by(round_len(self.size)) {
            let (round, end) = (meeting.round, len.min(first + round_len(self.size)));
            if meeting.arrived == 0 {
                meeting.len = len;
                meeting.least[round % 2][..end - first].fill(i64::MAX);
            }
            for (at, value) in
                values[..mine.end.min(end)].iter().enumerate().skip(mine.start.max(first))
            {
                let least = &mut meeting.least[round % 2][at - first];
                *least = (*value).into().min(*least);
            }
            meeting.is_broken |= meeting.len != len;
            meeting.arrived += 1;
            if meeting.is_broken {
                changed.notify_all();
            } else if meeting.arrived == self.size {
                (meeting.arrived, meeting.round) = (0, round + 1);
                changed.notify_all();
            }
            changed.wait_while(&mut meeting, |it| it.round == round && !it.is_broken);
            if meeting.round == round {
                let message = "a rank has left the group, or made another call";
                return Err(Error::new(ErrorKind::Group, message));
            }
            for (value, least) in values[first..end].iter_mut().zip(&meeting.least[round % 2]) {
                *value = T::try_from(*least).unwrap_or(*value);
            }
        }
        Ok(())
    }
}

impl Group for ThreadGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn reduce_min(&self, values: &mut [i64]) -> Result<(), Error> {
        self.meet(values, 0..values.len())
    }

    fn gather(&self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        super::group::check_gather(self, mine, all)?;
        let place = self.rank * mine.len()..(self.rank + 1) * mine.len();
        all[place.clone()].copy_from_slice(mine);
        self.meet(all, place)
    }
}

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        let (meeting, changed) = &*self.shared;
        meeting.lock().is_broken = true;
        changed.notify_all();
    }
}

impl fmt::Debug for ThreadGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadGroup")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_may_be_longer_than_a_round_or_empty() {
        std::thread::scope(|scope| {
            for group in ThreadGroup::ranks(3).unwrap() {
                scope.spawn(move || {
                    let mut values: Vec<_> = (0..300).map(|at| at + group.rank as i64).collect();
                    group.reduce_min(&mut values).unwrap();
                    assert_eq!(values, Vec::from_iter(0..300));
                    group.reduce_min(&mut []).unwrap();
                    let mut all = [[9; 100]; 3];
                    group.gather(&[200 + group.rank as u8; 100], all.as_flattened_mut()).unwrap();
                    assert_eq!(all, [[200; 100], [201; 100], [202; 100]]);
                    assert_eq!(group.gather(&[0], &mut [0]).unwrap_err().kind(), ErrorKind::Group);
                });
            }
        });
    }
}
