//! A group whose ranks are threads.

use crate::Group;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{io, mem};

/// One rank of a group inside one process, for tests and for jobs of a single rank.
///
/// Once a rank is dropped, as when its thread panics, the others' calls fail instead of waiting.
#[derive(Debug)]
pub struct ThreadGroup {
    rank: usize,
    size: usize,
    shared: Arc<(Mutex<Meeting>, Condvar)>,
}

#[derive(Debug, Default)]
struct Meeting {
    arrived: usize,
    round: u64,
    pending: Vec<i64>,
    /// Of the last round. The next cannot end before every rank has taken this.
    result: Arc<Vec<i64>>,
    is_broken: bool,
}

impl ThreadGroup {
    /// The ranks of a new group, in order. Give each to a thread.
    pub fn ranks(size: usize) -> Vec<Self> {
        let shared = Arc::default();
        (0..size).map(|rank| Self { rank, size, shared: Arc::clone(&shared) }).collect()
    }

    /// The minimum of `len` values, of which this rank has a say in those from `first` on.
    fn meet(&self, len: usize, first: usize, mine: &[i64]) -> io::Result<Arc<Vec<i64>>> {
        let (meeting, changed) = &*self.shared;
        let mut meeting = meeting.lock().unwrap_or_else(PoisonError::into_inner);
        if meeting.arrived == 0 {
            meeting.pending = vec![i64::MAX; len];
        }
        meeting.is_broken |= meeting.pending.len() != len;
        for (least, value) in meeting.pending.iter_mut().skip(first).zip(mine) {
            *least = (*least).min(*value);
        }
        let round = meeting.round;
        meeting.arrived += 1;
        if meeting.is_broken {
            changed.notify_all();
        } else if meeting.arrived == self.size {
            meeting.result = Arc::new(mem::take(&mut meeting.pending));
            (meeting.arrived, meeting.round) = (0, round + 1);
            changed.notify_all();
        }
        let meeting = changed
            .wait_while(meeting, |meeting| meeting.round == round && !meeting.is_broken)
            .unwrap_or_else(PoisonError::into_inner);
        if meeting.round == round {
            return Err(io::Error::other("a rank has left the group, or made another call"));
        }
        Ok(Arc::clone(&meeting.result))
    }
}

impl Group for ThreadGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn reduce_min(&self, values: &mut [i64]) -> io::Result<()> {
        let least = self.meet(values.len(), 0, values)?;
        values.copy_from_slice(&least);
        Ok(())
    }

    fn gather(&self, mine: &[u8], all: &mut [u8]) -> io::Result<()> {
        let mine: Vec<i64> = mine.iter().map(|&byte| byte.into()).collect();
        let gathered = self.meet(all.len(), self.rank * mine.len(), &mine)?;
        all.iter_mut().zip(gathered.iter()).for_each(|(byte, value)| *byte = *value as u8);
        Ok(())
    }
}

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        let (meeting, changed) = &*self.shared;
        meeting.lock().unwrap_or_else(PoisonError::into_inner).is_broken = true;
        changed.notify_all();
    }
}
