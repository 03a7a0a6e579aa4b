//! Sharing one long step among threads that end with it.
//!
//! The kernel puts a new page on the NUMA node of the thread that faults it in. So the threads keep
//! to the caller's node, and pages land where the caller alone would have put them.

use crate::{Thread, read_file};
use std::ffi::CStr;
use std::io::Write;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The most threads that one step starts.
const MOST_THREADS: usize = 31;

/// Calls `work` once with each number below `jobs`, on at most `threads` threads, of which the
/// caller is one. The caller makes up for any that cannot start. `name` has at most 15 bytes.
pub fn in_parallel(
    name: &'static CStr,
    jobs: usize,
    threads: usize,
    work: &(dyn Fn(usize) + Sync),
) {
    struct Started([Option<Thread>; MOST_THREADS]);
    impl Drop for Started {
        fn drop(&mut self) {
            self.0.iter_mut().filter_map(Option::take).for_each(Thread::join);
        }
    }
    let (next, others) = (AtomicUsize::new(0), threads.min(jobs).saturating_sub(1));
    let take_jobs = || {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|job| *job < jobs)
            .for_each(work)
    };
    let mut cpus = if others > 0 { nearby_cpus() } else { None };
    // A new thread often starts on its creator's processor, and is moved only after milliseconds.
    // SAFETY: the number is within the set.
    unsafe {
        if let Some(cpus) = cpus.as_mut().filter(|cpus| libc::CPU_COUNT(cpus) as usize > others) {
            libc::CPU_CLR(libc::sched_getcpu() as usize % (8 * size_of_val(cpus)), cpus);
        }
    }
    let body = || {
        // SAFETY: the set has that size.
        cpus.inspect(|cpus| _ = unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) });
        take_jobs();
    };
    // SAFETY: `started` joins each thread before what the body borrows goes, also in a panic.
    let body: &'static (dyn Fn() + Sync) = unsafe { mem::transmute(&body as &(dyn Fn() + Sync)) };
    let mut started = Started([const { None }; MOST_THREADS]);
    for place in started.0.iter_mut().take(others) {
        let Ok(thread) = Thread::spawn(name, body) else { break };
        *place = Some(thread);
    }
    take_jobs();
}

/// How many threads of [`in_parallel`] can run at once.
pub fn parallelism() -> usize {
    // SAFETY: it only reads the set.
    nearby_cpus().map_or(1, |cpus| unsafe { libc::CPU_COUNT(&cpus) } as usize)
}

/// The NUMA node that the calling thread runs on.
pub fn current_node() -> usize {
    let mut node: libc::c_uint = 0;
    // SAFETY: the call writes the one number that it is given room for.
    unsafe { libc::syscall(libc::SYS_getcpu, 0_usize, &raw mut node, 0_usize) };
    node as usize
}

/// The processors of the caller's node on which it may run.
fn nearby_cpus() -> Option<libc::cpu_set_t> {
    let (mut path, mut list) = ([0; 64], [0; 512]);
    write!(&mut path[..], "/sys/devices/system/node/node{}/cpulist", current_node()).ok()?;
    // A kernel without NUMA has no such file.
    let list = read_file(CStr::from_bytes_until_nul(&path).ok()?, &mut list).unwrap_or("0-1023");
    // SAFETY: a set is valid as zeroes, and each call is given its size or a number within it.
    unsafe {
        let (mut allowed, mut nearby) = (mem::zeroed(), mem::zeroed());
        if libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut allowed) != 0 {
            return None;
        }
        for cpu in listed(list).filter(|cpu| *cpu < 8 * size_of::<libc::cpu_set_t>()) {
            if libc::CPU_ISSET(cpu, &allowed) {
                libc::CPU_SET(cpu, &mut nearby);
            }
        }
        (libc::CPU_COUNT(&nearby) > 0).then_some(nearby)
    }
}

/// The numbers in a list such as `0-3,8`.
fn listed(list: &str) -> impl Iterator<Item = usize> {
    let bounds = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(bounds).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    #[test]
    fn a_list_has_spans_and_single_numbers() {
        assert!(listed("0-2,8,10-11\n").eq([0, 1, 2, 8, 10, 11]));
        assert_eq!(listed("\n").count(), 0);
    }

    #[test]
    fn the_jobs_run_at_once_and_each_runs_once() {
        crate::keep_library_loaded().unwrap();
        let (all, runs) = (Barrier::new(4), [const { AtomicUsize::new(0) }; 12]);
        in_parallel(c"test", runs.len(), 4, &|job| {
            all.wait();
            runs[job].fetch_add(1, Relaxed);
        });
        assert_eq!(runs.map(AtomicUsize::into_inner), [1; 12]);
    }
}
