//! A real cache on top of the hooks. An emulator has no pins, so the judge here is whether the
//! registrar is called again.

use crate::routes::{Change, ROUTES};
use test_registrar::{key, open};
use testkit::{Pages, isolated};

#[test]
fn every_route_leads_to_a_new_registration() {
    isolated(|| {
        let cache = open("monitors=memhooks,max_bytes=inf");
        for (name, prepare) in ROUTES {
            let Change { changed, run, .. } = prepare();
            let first = key(&cache, changed);
            assert_eq!(key(&cache, changed), first, "{name}: not cached");
            run();
            assert_ne!(key(&cache, changed), first, "{name}: stale");
            cache.flush().unwrap();
        }
    });
}

#[test]
fn by_default_an_ordinary_program_gets_the_hooks_alone_and_hits_at_once() {
    isolated(|| {
        let (cache, pages) = (open("monitors=auto"), Pages::new(1));
        assert_eq!(key(&cache, crate::range_of(&pages)), key(&cache, crate::range_of(&pages)));
        assert_eq!(monitor_memhooks::MONITOR.blind_spot(), None);
        assert_eq!(cache.monitors().collect::<Vec<_>>(), ["memhooks"]);
    });
}

#[test]
fn a_forked_child_registers_afresh_and_caches() {
    isolated(|| {
        let (cache, pages) = (open("monitors=memhooks,background=off"), Pages::new(1));
        let inherited = key(&cache, crate::range_of(&pages));
        testkit::in_fork(|| {
            let own = key(&cache, crate::range_of(&pages));
            assert_ne!(own, inherited);
            assert_eq!(key(&cache, crate::range_of(&pages)), own);
        });
    });
}

#[test]
fn the_cache_stays_right_when_the_hooks_are_bypassed() {
    isolated(|| {
        let (cache, pages) = (open("monitors=auto"), Pages::new(1));
        let first = key(&cache, crate::range_of(&pages));
        crate::patchers::silence_madvise();
        let second = key(&cache, crate::range_of(&pages));
        assert_ne!(second, first);
        assert!(cache.monitors().all(|name| name != "memhooks"));
        pages.replace(0, 1);
        assert_ne!(key(&cache, crate::range_of(&pages)), second);
    });
}

#[cfg(target_arch = "aarch64")]
#[test]
fn a_tagged_pointer_names_the_same_entry() {
    isolated(|| {
        let (cache, pages) = (open("monitors=memhooks"), Pages::new(1));
        let tagged = || {
            *cache
                .acquire_addr(pages.addr | 0xf3 << 56, 8, mrcache::Access::LOCAL_WRITE)
                .unwrap()
                .key()
        };
        let first = tagged();
        assert_eq!(key(&cache, crate::range_of(&pages)), first);
        pages.discard(0, 1);
        assert_ne!(tagged(), first);
    });
}
