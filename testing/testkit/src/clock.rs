//! The kernel's coarse clock, with which it stamps files before Linux 6.13.

/// Waits until a change to a file would get a later stamp than any so far. Until then a cache does
/// not keep that file's memory. A fixed time would not do, because an emulator's ticks can be late.
pub fn let_the_clock_tick() {
    let read = |clock: libc::clockid_t| {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the structure is writable.
        assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
        (time.tv_sec, time.tv_nsec)
    };
    let now = read(libc::CLOCK_REALTIME);
    while read(libc::CLOCK_REALTIME_COARSE) <= now {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
