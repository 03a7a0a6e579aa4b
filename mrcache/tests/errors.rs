//! Bad requests against real pins: each has its own error, pins nothing, and the cache works on.

use mrcache::{Access, Cache, Config, ErrorKind, Registrar, RegistrarError, Request};
use testkit::{Pages, drop_privileges, isolated, page_size, skip};
use uring_reg::Uring;

/// io_uring, except that it panics when asked for atomic rights.
struct Touchy(Uring);

impl Registrar for Touchy {
    type Key = <Uring as Registrar>::Key;

    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError> {
        assert!(!request.access().contains(Access::REMOTE_ATOMIC), "no atomics here");
        self.0.register(request)
    }

    fn deregister(&self, key: Self::Key) -> Result<(), RegistrarError> {
        self.0.deregister(key)
    }
}

/// What the kernel says is pinned.
fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    field.trim_matches([' ', '\t', 'k', 'B']).parse::<usize>().unwrap() * 1024
}

#[test]
fn each_bad_request_has_its_own_error_and_leaves_nothing_pinned() {
    isolated(|| {
        let page = page_size();
        drop_privileges(64 * page as u64);
        let cache = match Uring::with_slots(2) {
            Ok(ring) => Cache::new(Touchy(ring), Config::default()).unwrap(),
            Err(error) => return skip(&error.to_string()),
        };
        let (memory, odd) = (Pages::new(100), Pages::new(4));
        // SAFETY: the pages are ours, and nothing is in them.
        unsafe {
            libc::mprotect(odd.page(1) as *mut _, page, libc::PROT_READ);
            libc::munmap(odd.page(3) as *mut _, page);
        }
        let write = Access::LOCAL_WRITE;
        let fails = |addr, len, access, kind, words: &str| {
            let error = cache.acquire_addr(addr, len, access).unwrap_err();
            assert!(
                error.kind() == kind && error.to_string().contains(words),
                "{error:?}: {error}"
            );
        };
        let cases = [
            (memory.addr, 0, write, ErrorKind::ZeroLength, "zero".into()),
            (memory.addr, usize::MAX, write, ErrorKind::RangeWraps, "wrap".into()),
            (0, page, write, ErrorKind::NullAddress, "null".into()),
            (odd.page(2), 2 * page, write, ErrorKind::Unmapped, format!("{:#x}", odd.page(2))),
            (odd.addr, 2 * page, write, ErrorKind::Protected, "read-only".into()),
            (
                memory.addr,
                page,
                Access::REMOTE_ATOMIC,
                ErrorKind::RegistrarPanicked,
                "no atomics here".into(),
            ),
            (
                memory.addr,
                memory.len,
                write,
                ErrorKind::LockLimit,
                format!("RLIMIT_MEMLOCK of {}", 64 * page),
            ),
        ];
        for (addr, len, access, kind, words) in cases {
            let good = cache.acquire_addr(memory.addr, page, write).unwrap();
            let before = pinned_bytes();
            fails(addr, len, access, kind, &words);
            assert_eq!((pinned_bytes(), cache.counters().registrations), (before, 1));
            assert_eq!(
                cache.acquire_addr(memory.addr, 1, write).unwrap().key().index(),
                good.key().index()
            );
        }

        let held = [0, 1].map(|index| cache.acquire_addr(memory.page(index), page, write).unwrap());
        let before = pinned_bytes();
        fails(memory.page(5), page, write, ErrorKind::RegistrarFull, "full");
        assert!(before >= 2 * page && pinned_bytes() == before);
        drop(held);
        drop(cache.acquire_addr(memory.page(5), page, write).unwrap());
        cache.flush().unwrap();
        assert_eq!(cache.counters().pinned_bytes, 0);
        testkit::eventually("the kernel unpins", || pinned_bytes() < before - page);
    });
}

/// Fails with the `errno` that it holds.
struct Refusing(i32);

impl Registrar for Refusing {
    type Key = ();

    fn register(&self, _: &Request) -> Result<(), RegistrarError> {
        Err(RegistrarError::new(self.0, ""))
    }

    fn deregister(&self, _: ()) -> Result<(), RegistrarError> {
        Ok(())
    }
}

#[test]
fn an_errno_of_either_sign_names_the_cause_and_zero_is_no_success() {
    for (given, kind, errno) in [
        (libc::ENOSPC, ErrorKind::RegistrarFull, libc::ENOSPC),
        (-libc::ENOSPC, ErrorKind::RegistrarFull, libc::ENOSPC),
        (0, ErrorKind::RegistrarFailed, libc::EIO),
        (i32::MIN, ErrorKind::RegistrarFailed, i32::MAX),
    ] {
        let config = Config::default().with_monitors("manual").unwrap();
        let cache = Cache::new(Refusing(given), config).unwrap();
        let error = cache.acquire(&[0_u8; 64], Access::LOCAL_READ).unwrap_err();
        assert_eq!((error.kind(), error.errno()), (kind, Some(errno)), "{given}");
    }
}

#[test]
fn an_error_becomes_an_io_error_that_keeps_it() {
    let error = std::io::Error::from(Config::default().with_options("strict=7").unwrap_err());
    assert!(error.kind() == std::io::ErrorKind::InvalidInput && error.to_string().contains("`7`"));
    assert_eq!(error.downcast::<mrcache::Error>().unwrap().kind(), ErrorKind::BadOption);
}
