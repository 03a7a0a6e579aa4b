//! Misses back untouched memory, but only for a registrar that would make it resident anyway.

use mrcache::{Access, AcquireOptions, Cache, Capabilities, Config, Registrar};
use mrcache::{RegistrarError, Request};
use testkit::{Pages, isolated, page_size};

const LEN: usize = 32 << 20;

/// Its key is how many bytes were resident when it was called.
struct Observer {
    pins: bool,
    declares: bool,
}

fn resident(addr: usize) -> usize {
    let mut states = vec![0_u8; LEN / page_size()];
    // SAFETY: there is a byte for each page.
    assert_eq!(unsafe { libc::mincore(addr as _, LEN, states.as_mut_ptr()) }, 0);
    states.iter().filter(|state| *state & 1 != 0).count() * page_size()
}

impl Registrar for Observer {
    type Key = usize;

    fn register(&self, request: &Request) -> Result<usize, RegistrarError> {
        let (start, before) = (request.range().start(), resident(request.range().start()));
        if self.pins {
            // SAFETY: the test's pages hold nothing.
            unsafe { (start as *mut u8).write_bytes(0, LEN) };
        }
        Ok(before)
    }

    fn deregister(&self, _: usize) -> Result<(), RegistrarError> {
        Ok(())
    }

    fn capabilities(&self) -> Capabilities {
        if self.declares { Capabilities::new().pins_pages() } else { Capabilities::new() }
    }
}

/// For each of three new buffers, whether it had been backed when the registrar got it.
fn backed(observer: Observer, settings: &str, options: AcquireOptions) -> [bool; 3] {
    let cache = Cache::new(observer, Config::default().with_options(settings).unwrap()).unwrap();
    [(); 3].map(|()| {
        let pages = Pages::new(LEN / page_size());
        *cache.acquire_with(pages.addr, LEN, Access::LOCAL_WRITE, options).unwrap().key() > 0
    })
}

#[test]
fn a_registrar_that_declares_its_pins_gets_backed_memory_cached_or_not() {
    isolated(|| {
        if mrcache::lock_limit().is_some_and(|limit| limit < LEN) {
            return testkit::skip("the lock limit is too low");
        }
        let (declared, plain) = (|| Observer { pins: true, declares: true }, AcquireOptions::new());
        for settings in ["", "monitors=none", "monitors=uffd", "huge_pages = Shared"] {
            assert_eq!(backed(declared(), settings, plain), [true; 3], "{settings}");
        }
        assert_eq!(backed(declared(), "", plain.uncached()), [true; 3]);
        assert_eq!(backed(declared(), "huge_pages=off", plain), [false; 3]);
        assert_eq!(
            backed(Observer { pins: true, declares: false }, "", plain),
            [false, true, true]
        );
    });
}

#[test]
fn a_registrar_that_pins_nothing_costs_no_memory() {
    let observer = Observer { pins: false, declares: false };
    assert_eq!(backed(observer, "huge_pages=shared", AcquireOptions::new()), [false; 3]);
}

#[test]
fn the_setting_reads_as_people_type_it() {
    let value = |typed: &str| {
        let config = Config::default().with_options(&format!("huge-pages = {typed}"))?;
        let setting = config.settings().find(|it| it.key() == "huge_pages").unwrap();
        Ok::<_, mrcache::Error>(setting.value().to_string())
    };
    for (typed, clean) in
        [("0", "off"), ("No", "off"), ("yes", "on"), ("auto", "on"), ("SHARED", "shared")]
    {
        assert_eq!(value(typed).unwrap(), clean);
    }
    assert!(value("2M").unwrap_err().to_string().contains("`on`, `off` or `shared`"));
}
