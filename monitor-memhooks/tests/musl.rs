//! On musl the hooks refuse, and a cache leaves the watching to userfaultfd.

#![cfg(target_env = "musl")]

mod refusals {
    #[test]
    fn musl() {
        let refusal = monitor_memhooks::MONITOR.start().unwrap_err().to_string();
        assert!(refusal.starts_with("musl cannot be hooked"), "{refusal}");
    }
}

mod cache {
    use mrcache::AddrRange;
    use test_registrar::{key, open};
    use testkit::{Pages, isolated};

    #[test]
    fn userfaultfd_keeps_it_fresh() {
        isolated(|| {
            let cache = open("monitors=auto,max_bytes=inf");
            if cache.monitors().count() == 0 {
                return testkit::skip("userfaultfd is not available");
            }
            assert_eq!(Vec::from_iter(cache.monitors()), ["uffd"]);
            let check = |range, change: Box<dyn FnOnce() + '_>| {
                let first = key(&cache, range);
                assert_eq!(key(&cache, range), first);
                change();
                assert_ne!(key(&cache, range), first);
            };
            let pages = Pages::new(2);
            let range = AddrRange::saturating(pages.addr, pages.len);
            check(range, Box::new(|| pages.discard(1, 1)));
            check(range, Box::new(|| pages.replace(0, 1)));
            let block = vec![1_u8; 1 << 20];
            check(AddrRange::of(&block), Box::new(move || drop(block)));
        });
    }
}
