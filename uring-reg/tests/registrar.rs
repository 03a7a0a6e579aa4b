//! The registrar under a cache, with the kernel's own pins and limits.

use io_uring::{IoUring, opcode, types::Fd};
use mrcache::{
    Access, AddrRange, Cache, Config, ErrorKind, Handle, Registrar, RegistrarError, Request,
};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};
use testkit::{Pages, deny, drop_privileges, eventually, in_fork, isolated, page_size, skip};
use uring_reg::Uring;

#[global_allocator]
static HEAP: testkit::FailingHeap = testkit::FailingHeap;

/// Runs `body` in a process of its own, where io_uring works.
fn with_io_uring(body: impl FnOnce()) {
    isolated(|| match Uring::new() {
        Ok(_) => body(),
        Err(why) => skip(&why.to_string()),
    });
}

fn cache_on(uring: Result<Uring, RegistrarError>, options: &str) -> Cache<Uring> {
    Cache::new(uring.unwrap(), Config::default().with_options(options).unwrap()).unwrap()
}

fn acquire(cache: &Cache<Uring>, pages: &Pages) -> Result<Handle<Uring>, mrcache::Error> {
    cache.acquire_addr(pages.addr, pages.len, Access::LOCAL_READ)
}

fn request(bytes: &[u8]) -> Request {
    Request::new(AddrRange::of(bytes), Access::LOCAL_WRITE)
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Registers `bytes`, sends them to `file` and deregisters, with no allocation of its own.
fn send(uring: &Uring, file: &io::PipeWriter, bytes: &[u8]) -> Result<usize, RegistrarError> {
    let key = uring.register(&request(bytes))?;
    let sent = uring.write_fixed(file, &key, bytes, None);
    uring.deregister(key).and(sent)
}

fn is_anything_pinned() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().any(|line| line.starts_with("VmPin:") && !line.ends_with(" 0 kB"))
}

/// What the caller's ring reads at the start of a registered buffer.
fn first_byte(ring: &mut IoUring, handle: &Handle<Uring>) -> u8 {
    let (mut reader, writer) = io::pipe().unwrap();
    let (file, addr) = (Fd(writer.as_raw_fd()), handle.range().start() as *const u8);
    let write = opcode::WriteFixed::new(file, addr, 1, handle.key().index()).build();
    // SAFETY: the kernel only reads, and the pipe outlives the operation.
    unsafe { ring.submission().push(&write) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), 1);
    let mut byte = [0];
    reader.read_exact(&mut byte).unwrap();
    byte[0]
}

fn page_of(byte: u8) -> Pages {
    let page = Pages::new(1);
    // SAFETY: the page is ours.
    unsafe { *(page.addr as *mut u8) = byte };
    page
}

/// Receives a message into `buffer` through its pin, on the registrar's own ring.
fn receives(cache: &Cache<Uring>, buffer: &mut [u8], message: &[u8]) -> bool {
    let handle = cache.acquire(buffer, Access::LOCAL_WRITE).unwrap();
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(message).unwrap();
    // SAFETY: the handle has just been acquired.
    let len = unsafe { cache.registrar().read_fixed(&reader, handle.key(), buffer, None) }.unwrap();
    buffer[..len] == *message
}

#[test]
fn the_key_is_the_buffer_index_on_the_callers_ring_which_is_left_as_it_was() {
    with_io_uring(|| {
        let mut ring = IoUring::new(2).unwrap();
        let cache = cache_on(Uring::on_ring(&ring, 8), "");
        let pages = [11, 22, 33].map(page_of);
        let handles = pages.each_ref().map(|page| acquire(&cache, page).unwrap());
        assert_eq!(handles.each_ref().map(|handle| first_byte(&mut ring, handle)), [11, 22, 33]);

        let refusal = cache.registrar().write_fixed(io::stdout(), handles[0].key(), &[], None);
        assert!(refusal.unwrap_err().to_string().contains("the ring is the caller's"));
        let second = Uring::on_ring(&ring, 8).unwrap_err().to_string();
        assert!(second.contains("already has registered buffers"), "{second}");
        drop((handles, cache));
        assert!(!is_anything_pinned());
        Uring::on_ring(&ring, 8).unwrap();
    });
}

#[test]
fn a_read_that_outlives_its_dropped_buffer_on_the_callers_ring_reaches_no_other() {
    with_io_uring(|| {
        const LEN: usize = 16 << 10;
        let (mut ring, (reader, mut writer)) = (IoUring::new(2).unwrap(), io::pipe().unwrap());
        let cache = cache_on(Uring::on_ring(&ring, 8), "");
        let mut owned = cache.acquire_owned(vec![0_u8; LEN], Access::LOCAL_WRITE).unwrap();
        let (file, index) = (Fd(reader.as_raw_fd()), owned.key().index());
        let read = opcode::ReadFixed::new(file, owned.as_mut_ptr(), LEN as u32, index).build();
        // SAFETY: that is what `Owned` promises.
        unsafe { ring.submission().push(&read) }.unwrap();
        ring.submit().unwrap();
        drop(owned);
        cache.flush().unwrap();

        let others: Vec<Vec<u8>> = (0..20).map(|_| vec![1; LEN]).collect();
        writer.write_all(&[2; LEN]).unwrap();
        ring.submit_and_wait(1).unwrap();
        assert!(ring.completion().next().unwrap().result() > 0, "deregistering does not stop it");
        assert!(others.iter().all(|other| other == &[1; LEN]));
    });
}

#[test]
fn a_bad_slot_count_or_descriptor_is_named() {
    with_io_uring(|| {
        for slots in [0, 16385, usize::MAX] {
            let error = Uring::with_slots(slots).unwrap_err().to_string();
            assert!(
                error.contains(&format!("from 1 to 16384 buffer slots, not {slots}")),
                "{error}"
            );
        }
        let error = Uring::on_ring(fs::File::open("/dev/null").unwrap(), 1).unwrap_err();
        assert!(error.to_string().contains("not an io_uring"), "{error}");
    });
}

#[test]
fn a_full_table_evicts_and_fails_only_when_every_slot_is_held() {
    with_io_uring(|| {
        let cache = cache_on(Uring::with_slots(2), "");
        let pages = [1, 2, 3, 4, 5].map(page_of);
        pages.iter().for_each(|page| drop(acquire(&cache, page).unwrap()));
        let held = [&pages[0], &pages[1]].map(|page| acquire(&cache, page).unwrap());
        let error = acquire(&cache, &pages[2]).unwrap_err();
        assert_eq!((error.kind(), error.errno()), (ErrorKind::RegistrarFull, Some(libc::ENOSPC)));
        drop(held);
        drop(acquire(&cache, &pages[2]).unwrap());
    });
}

#[test]
fn the_lock_limit_evicts_and_a_request_above_it_names_it() {
    with_io_uring(|| {
        let limit = 4 << 20;
        drop_privileges(limit as u64);
        let cache = cache_on(Uring::new(), "max_bytes=inf");
        let buffers: Vec<_> = (0..12).map(|_| Pages::new(limit / 4 / page_size())).collect();
        buffers.iter().for_each(|buffer| drop(acquire(&cache, buffer).unwrap()));
        assert!(cache.counters().evictions >= 8);
        let error = acquire(&cache, &Pages::new(2 * limit / page_size())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockLimit, "{error}");
    });
}

#[test]
fn memory_that_the_kernel_refuses_says_why_and_costs_no_slot() {
    with_io_uring(|| {
        let cache = cache_on(Uring::with_slots(1), "");
        static CONSTANT: [u8; 64] = [7; 64];
        let error = cache.acquire(&CONSTANT, Access::LOCAL_READ).unwrap_err();
        assert!(error.to_string().contains("pins only writable memory"), "{error}");
        // Nothing is mapped there, so a kernel with a higher limit pins nothing either.
        let vast = AddrRange::new(1 << 36, 1 << 41).unwrap();
        let error =
            cache.registrar().register(&Request::new(vast, Access::LOCAL_READ)).unwrap_err();
        assert_eq!(error.errno(), Some(libc::EMSGSIZE), "{error}");
        let nothing = Request::new(AddrRange::default(), Access::LOCAL_READ);
        assert_eq!(cache.registrar().register(&nothing).unwrap_err().errno(), Some(libc::EINVAL));
        assert!(receives(&cache, &mut [0; 16], b"still works"));
    });
}

#[test]
fn a_key_works_only_on_its_own_ring() {
    with_io_uring(|| {
        let (one, other, bytes) = (Uring::new().unwrap(), Uring::new().unwrap(), vec![0; 8]);
        let key = one.register(&request(&bytes)).unwrap();
        let error = other.write_fixed(io::stdout(), &key, &bytes, None).unwrap_err();
        assert_eq!(error.errno(), Some(libc::EINVAL));
        assert_eq!(other.deregister(key).unwrap_err().errno(), Some(libc::EINVAL));
    });
}

#[test]
fn a_forked_child_gets_a_ring_of_its_own_or_an_error_and_the_parent_keeps_its_pins() {
    with_io_uring(|| {
        let mut ring = IoUring::new(2).unwrap();
        let (own, lent) = (cache_on(Uring::new(), ""), cache_on(Uring::on_ring(&ring, 1), ""));
        let (mut buffer, page) = (vec![0; 16], page_of(42));
        assert!(receives(&own, &mut buffer, b"before"));
        let held = acquire(&lent, &page).unwrap();
        let mut inherited = Some((own, lent, held));
        in_fork(|| {
            let (own, lent, _held) = inherited.take().unwrap();
            assert!(receives(&own, &mut buffer, b"child"));
            assert_eq!(acquire(&lent, &page).unwrap_err().kind(), ErrorKind::Forked);
        });
        let (own, _lent, held) = inherited.unwrap();
        assert!(receives(&own, &mut buffer, b"after"));
        assert_eq!(first_byte(&mut ring, &held), 42);
    });
}

#[test]
fn a_single_issuer_ring_loses_no_slot_to_other_threads() {
    with_io_uring(|| {
        let Ok(mut ring) = IoUring::builder().setup_single_issuer().build(2) else {
            return skip("IORING_SETUP_SINGLE_ISSUER needs Linux 6.0");
        };
        let cache = cache_on(Uring::on_ring(&ring, 1), "");
        for byte in 1..5 {
            let page = page_of(byte);
            assert_eq!(first_byte(&mut ring, &acquire(&cache, &page).unwrap()), byte);
            drop(page);
            eventually("the background thread deregisters", || cache.counters().registrations == 0);
        }
        assert_eq!(cache.counters().failed_deregistrations, 0);
        drop(acquire(&cache, &page_of(5)).unwrap());
        drop(cache);
        assert!(!is_anything_pinned());

        let cache = cache_on(Uring::on_ring(&ring, 1), "background=off");
        let elsewhere = thread::scope(|scope| scope.spawn(|| acquire(&cache, &page_of(0))).join());
        let error = elsewhere.unwrap().unwrap_err();
        assert!(error.to_string().contains("IORING_SETUP_SINGLE_ISSUER"), "{error}");
        drop(acquire(&cache, &page_of(6)).unwrap());
        cache.reclaim().unwrap();
        eventually("the kernel unpins", || !is_anything_pinned());
    });
}

#[test]
fn a_forbidden_io_uring_says_why() {
    with_io_uring(|| {
        deny(libc::SYS_io_uring_setup, libc::EPERM);
        let error = Uring::new().unwrap_err();
        assert_eq!(error.errno(), Some(libc::EPERM));
        assert!(error.to_string().starts_with("io_uring is forbidden"), "{error}");
    });
}

#[test]
fn each_denied_call_is_named_and_leaks_nothing() {
    with_io_uring(|| {
        let ((_reader, file), bytes) = (io::pipe().unwrap(), vec![1; 8]);
        for (call, at_opening, at_sending) in [
            (libc::SYS_mmap, Some("io_uring"), None),
            (libc::SYS_madvise, Some("io_uring"), None),
            (libc::SYS_io_uring_register, Some("is forbidden"), Some("io_uring_register")),
            (libc::SYS_io_uring_enter, None, Some("io_uring_enter")),
            (libc::SYS_uname, None, None),
            (libc::SYS_munmap, None, None),
        ] {
            in_fork(|| {
                let (earlier, before) = (Uring::with_slots(1).unwrap(), descriptors());
                deny(call, libc::EPERM);
                let outcomes = [Uring::with_slots(1).err(), send(&earlier, &file, &bytes).err()];
                for (error, words) in outcomes.into_iter().zip([at_opening, at_sending]) {
                    assert_eq!(error.is_some(), words.is_some(), "call {call}: {error:?}");
                    let Some((error, words)) = error.zip(words) else { continue };
                    assert_eq!(error.errno(), Some(libc::EPERM));
                    assert!(error.to_string().contains(words), "{error}");
                }
                assert_eq!(descriptors(), before);
            });
        }
    });
}

#[test]
fn a_callers_ring_is_refused_if_it_cannot_be_kept_from_children_or_kept_at_all() {
    isolated(|| {
        let Ok(ring) = IoUring::new(1) else { return skip("it needs io_uring") };
        for (call, words) in [(libc::SYS_madvise, "forks"), (libc::SYS_fcntl, "descriptor")] {
            in_fork(|| {
                deny(call, libc::EPERM);
                let error = Uring::on_ring(&ring, 1).unwrap_err();
                assert!(error.to_string().contains(words), "{error}");
            });
        }
    });
}

#[test]
fn a_read_that_the_kernel_has_begun_ends_before_the_call_returns() {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, SeqCst);
    }
    with_io_uring(|| {
        let (uring, mut bytes) = (Uring::new().unwrap(), vec![0; 4]);
        let (key, (reader, mut writer)) =
            (uring.register(&request(&bytes)).unwrap(), io::pipe().unwrap());
        // SAFETY: the handler only counts.
        let (us, our_id) = unsafe {
            libc::signal(libc::SIGUSR1, count as *const () as usize);
            (libc::pthread_self() as usize, libc::gettid())
        };
        let is_in = move |call: libc::c_long| {
            let now = fs::read_to_string(format!("/proc/self/task/{our_id}/syscall")).unwrap();
            now.starts_with(&format!("{call} "))
        };
        let other = thread::spawn(move || {
            eventually("the read waits", || is_in(libc::SYS_io_uring_enter));
            deny(libc::SYS_io_uring_enter, libc::EPERM);
            // SAFETY: the thread outlives this one.
            unsafe { libc::pthread_kill(us as _, libc::SIGUSR1) };
            eventually("it waits in another way", || is_in(libc::SYS_nanosleep));
            writer.write_all(b"late").unwrap();
        });
        // SAFETY: the pages are those that were registered.
        assert_eq!(unsafe { uring.read_fixed(&reader, &key, &mut bytes, None) }.unwrap(), 4);
        assert_eq!((&bytes[..], SIGNALS.load(SeqCst)), (&b"late"[..], 1));
        other.join().unwrap();
    });
}

#[test]
fn the_wait_for_an_old_kernel_to_unpin_ends_though_slots_keep_being_emptied() {
    const UNAME26: libc::c_ulong = 0x0002_0000;
    with_io_uring(|| {
        // SAFETY: this only makes `uname` report version 2.6.
        if unsafe { libc::personality(UNAME26) } < 0 {
            return skip("it needs leave to change the personality");
        }
        drop_privileges(1 << 20);
        let (uring, small, large) = (Uring::with_slots(2).unwrap(), vec![0; 8], vec![0; 2 << 20]);
        let churn = || uring.register(&request(&small)).and_then(|key| uring.deregister(key));
        churn().unwrap();
        deny(libc::SYS_nanosleep, libc::EPERM);
        deny(libc::SYS_clock_nanosleep, libc::EPERM);
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let _ = churn();
                    thread::park_timeout(Duration::from_millis(100));
                }
            });
            let outcome = uring.register(&request(&large));
            is_done.store(true, SeqCst);
            assert_eq!(outcome.unwrap_err().errno(), Some(libc::ENOMEM));
        });
    });
}

#[test]
fn a_failed_allocation_is_an_error_that_leaks_nothing_and_the_next_try_works() {
    with_io_uring(|| {
        let ((_reader, file), bytes) = (io::pipe().unwrap(), vec![1; 8]);
        let (inherited, before) = (Uring::new().unwrap(), descriptors());
        let works = |attempt: &dyn Fn() -> Result<usize, RegistrarError>| {
            let check = |outcome: Result<usize, RegistrarError>| {
                if let Err(error) = outcome {
                    assert_eq!((error.errno(), descriptors()), (Some(libc::ENOMEM), before));
                }
                assert_eq!(attempt().unwrap(), bytes.len());
            };
            testkit::with_each_allocation_failing(attempt, check)
        };
        assert_eq!(works(&|| send(&Uring::new()?, &file, &bytes)), 4);
        assert_eq!(works(&|| send(&inherited, &file, &bytes)), 4);

        deny(libc::SYS_io_uring_setup, libc::EPERM);
        let refusals = || [Uring::on_ring(&file, 0), Uring::on_ring(&file, 1), Uring::new()];
        testkit::with_each_allocation_failing(refusals, |errors| {
            let errnos = errors.map(|error| error.unwrap_err().errno().unwrap());
            assert!(matches!(errnos, [libc::EINVAL, libc::EOPNOTSUPP | libc::ENOMEM, libc::EPERM]));
        });
    });
}
