//! Under the default limit, a large buffer stays registered for as long as it is in use.

mod recorder;

use mrcache::{Cache, Config, RegistrarError};
use recorder::{Probe, Recorder, key, pages};
use std::time::Duration;
use testkit::{drop_privileges, eventually, isolated, page_size};

/// The lock limit in pages, which the registrar enforces. The default of `max_bytes` is half of it.
const LIMIT: usize = 256;

fn open(options: &str) -> (Cache<Recorder>, Probe) {
    drop_privileges((LIMIT * page_size()) as u64);
    let (config, probe) =
        (Config::default().with_options(&format!("monitors=manual,{options}")), Probe::default());
    let pinned = probe.clone();
    probe.on_register(move |request| {
        match pinned.live_bytes() + request.range().len() <= LIMIT * page_size() {
            true => Ok(()),
            false => Err(RegistrarError::new(libc::ENOMEM, "")),
        }
    });
    (Cache::new(probe.recorder(), config.unwrap()).unwrap(), probe)
}

#[test]
fn it_stays_between_uses_and_goes_within_seconds_of_the_last() {
    isolated(|| {
        let (cache, probe) = open("");
        key(&cache, pages(0, 160));
        for step in 0..40 {
            assert_eq!(key(&cache, pages(step, 1)), 1);
            std::thread::sleep(Duration::from_millis(100));
        }
        eventually("the idle buffer is deregistered", || probe.live() == 0);
    });
}

#[test]
fn small_buffers_keep_to_the_room_that_it_leaves() {
    isolated(|| {
        let (cache, probe) = open("");
        for index in 0..500 {
            assert_eq!(key(&cache, pages(0, 160)), 1);
            key(&cache, pages(1000 + index, 1));
            assert!(probe.live_bytes() <= LIMIT / 8 * 7 * page_size());
        }
    });
}

#[test]
fn it_goes_as_soon_as_anything_else_needs_the_room() {
    isolated(|| {
        let (cache, probe) = open("background=off");
        let neighbour = Probe::default();
        for (index, other) in [pages(1000, 160), pages(2000, 100)].into_iter().enumerate() {
            let large = key(&cache, pages(index * 200, 160));
            key(&cache, other);
            assert!(!probe.is_live(large));
            cache.flush().unwrap();
        }
        key(&cache, pages(0, 160));
        assert!(cache.evict().unwrap() && probe.live() == 0);

        let (cache, probe) = open("");
        let large = key(&cache, pages(0, 160));
        neighbour.on_register(move |_| match probe.is_live(large) {
            true => Err(RegistrarError::new(libc::ENOMEM, "")),
            false => Ok(()),
        });
        let config = Config::default().with_monitors("manual").unwrap();
        key(&Cache::new(neighbour.recorder(), config).unwrap(), pages(0, 100));
    });
}

#[test]
fn two_that_take_turns_both_stay_and_a_stream_does_not() {
    isolated(|| {
        let (cache, probe) = open("");
        (0..100).for_each(|turn| _ = key(&cache, pages(turn % 2 * 100, 96)));
        assert_eq!(probe.get().made, 3);
        cache.flush().unwrap();
        for index in 10..110 {
            key(&cache, pages(index * 100, 32));
            assert!(probe.live_bytes() <= LIMIT / 2 * page_size());
        }
    });
}

#[test]
fn a_bound_that_the_user_has_set_stays_hard() {
    isolated(|| {
        let (cache, probe) = open(&format!("max_bytes={}", 128 * page_size()));
        assert_eq!([0; 2].map(|_| (key(&cache, pages(0, 160)), probe.live())), [(1, 0), (2, 0)]);
    });
}

#[test]
fn overlapping_views_of_one_settle_on_one_registration() {
    isolated(|| {
        let (cache, probe) = open("");
        (0..50).for_each(|turn| _ = key(&cache, pages(turn % 2, 160)));
        assert_eq!((cache.counters().misses, probe.live()), (2, 1));
    });
}
