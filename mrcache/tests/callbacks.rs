//! Callbacks that only Rust has: destructors of keys, panics, and subscribers of `tracing`.
//! `mrcache-c/tests/harmless.rs` tries each callback against each call.

mod recorder;

use mrcache::monitor::{manual, subscribe};
use mrcache::{Access, AddrRange, Cache, Config, Handle, Registrar, RegistrarError, Request};
use recorder::{page, pages};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use testkit::{eventually, isolated};

const BACKLOG: usize = 5000;
/// A recursion for each entry of the backlog would overflow it at once.
const SMALL_STACK: usize = 128 << 10;

#[derive(Default)]
struct Shared {
    cache: OnceLock<Weak<Cache<Caller>>>,
    /// What the next registration keeps in its key.
    next_key: Mutex<Option<Key>>,
    live: AtomicUsize,
    retired: AtomicUsize,
}

#[derive(Default)]
struct Key {
    _handle: Option<Handle<Caller>>,
}

/// It calls `on_retired` for each entry but the first page's.
struct Caller {
    shared: Arc<Shared>,
    on_retired: fn(&Cache<Caller>),
}

impl Registrar for Caller {
    type Key = Key;

    fn register(&self, _: &Request) -> Result<Key, RegistrarError> {
        self.shared.live.fetch_add(1, SeqCst);
        Ok(self.shared.next_key.lock().unwrap().take().unwrap_or_default())
    }

    fn deregister(&self, _: Key) -> Result<(), RegistrarError> {
        self.shared.live.fetch_sub(1, SeqCst);
        Ok(())
    }

    fn retired(&self, _: &Key, request: &Request) {
        if request.range() != pages(0, 1) {
            self.shared.retired.fetch_add(1, SeqCst);
            self.shared.cache.get().and_then(Weak::upgrade).inspect(|it| (self.on_retired)(it));
        }
    }
}

fn open(options: &str, on_retired: fn(&Cache<Caller>)) -> (Arc<Cache<Caller>>, Arc<Shared>) {
    let config = Config::default().with_options(&format!("monitors=manual,{options}")).unwrap();
    let shared = Arc::new(Shared::default());
    let cache =
        Arc::new(Cache::new(Caller { shared: shared.clone(), on_retired }, config).unwrap());
    shared.cache.set(Arc::downgrade(&cache)).unwrap();
    (cache, shared)
}

fn take(cache: &Cache<Caller>, index: usize) -> Handle<Caller> {
    cache.acquire_addr(page(index), 1, Access::LOCAL_WRITE).unwrap()
}

fn fill(cache: &Cache<Caller>) {
    (1..=BACKLOG).for_each(|index| drop(take(cache, index)));
}

fn on_a_small_stack(body: impl FnOnce() + Send + 'static) {
    isolated(|| {
        thread::Builder::new().stack_size(SMALL_STACK).spawn(body).unwrap().join().unwrap()
    });
}

/// The registrar is dropped after all else.
fn wait_until_gone(shared: &Arc<Shared>) {
    eventually("the registrar is dropped", || Arc::strong_count(shared) == 1);
    assert_eq!(shared.live.load(SeqCst), 0);
}

#[test]
fn a_callback_that_acquires_reclaims_and_panics_gets_through_any_backlog() {
    on_a_small_stack(|| {
        for options in ["background=on", "background=off", "max_entries=8"] {
            let (cache, shared) = open(options, |cache| {
                let _held = take(cache, 0);
                cache.reclaim().unwrap();
                std::panic::resume_unwind(Box::new("on purpose"));
            });
            fill(&cache);
            cache.flush().unwrap();
            assert_eq!(shared.retired.load(SeqCst), BACKLOG);
            drop(cache);
            wait_until_gone(&shared);
        }
    });
}

#[test]
fn a_chain_of_keys_that_each_own_a_handle_is_undone_without_recursion() {
    on_a_small_stack(|| {
        for options in ["background=on", "background=off", "max_entries=0"] {
            let (cache, shared) = open(options, |_| {});
            let last = (1..=BACKLOG).fold(None, |before, index| {
                *shared.next_key.lock().unwrap() = Some(Key { _handle: before });
                Some(take(&cache, index))
            });
            drop((cache, last));
            wait_until_gone(&shared);
        }
    });
}

#[test]
fn a_callback_may_be_the_caches_last_owner() {
    static STAGE: AtomicUsize = AtomicUsize::new(0);
    fn outlast_the_program(_: &Cache<Caller>) {
        _ = STAGE.compare_exchange(0, 1, SeqCst, SeqCst);
        eventually("the program lets go", || STAGE.load(SeqCst) == 2);
    }
    isolated(|| {
        for is_subscriber in [false, true] {
            STAGE.store(0, SeqCst);
            let (cache, shared) =
                open("", if is_subscriber { |_| {} } else { outlast_the_program });
            fill(&cache);
            let weak = Arc::downgrade(&cache);
            let hear = move |_| _ = weak.upgrade().inspect(|cache| outlast_the_program(cache));
            let _subscription = is_subscriber.then(|| subscribe(AddrRange::ALL, hear).unwrap());
            manual::report(pages(1, BACKLOG / 2));
            eventually("the callback has the cache", || STAGE.load(SeqCst) == 1);
            drop(cache);
            STAGE.store(2, SeqCst);
            wait_until_gone(&shared);
        }
    });
}

#[test]
fn a_cache_that_closes_while_a_held_entry_is_being_retired_leaks_nothing() {
    static STAGE: AtomicUsize = AtomicUsize::new(0);
    isolated(|| {
        let (cache, shared) = open("", |_| {
            STAGE.store(1, SeqCst);
            eventually("the program lets go", || STAGE.load(SeqCst) == 2);
        });
        let held = take(&cache, 1);
        cache.invalidate(pages(1, 1));
        eventually("the callback has the cache", || STAGE.load(SeqCst) == 1);
        drop((cache, held));
        STAGE.store(2, SeqCst);
        wait_until_gone(&shared);
    });
}

#[test]
fn a_subscriber_of_tracing_may_call_the_cache() {
    use tracing::{Event, Metadata, span};
    struct Meddler(Weak<Cache<Caller>>, Arc<AtomicUsize>);
    impl tracing::Subscriber for Meddler {
        fn event(&self, _: &Event) {
            if let Some(cache) = self.0.upgrade() {
                drop((take(&cache, 0), cache.counters()));
                cache.flush().unwrap();
                self.1.fetch_add(1, SeqCst);
            }
        }
        fn enabled(&self, _: &Metadata) -> bool {
            true
        }
        fn new_span(&self, _: &span::Attributes) -> span::Id {
            span::Id::from_u64(1)
        }
        fn record(&self, _: &span::Id, _: &span::Record) {}
        fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
        fn enter(&self, _: &span::Id) {}
        fn exit(&self, _: &span::Id) {}
    }
    isolated(|| {
        let ((cache, shared), messages) = (open("max_entries=8", |_| {}), Arc::default());
        // `tracing` does not hand a thread's subscriber the events of its own calls.
        tracing::subscriber::with_default(
            Meddler(Arc::downgrade(&cache), Arc::clone(&messages)),
            || {
                (1..100).for_each(|index| drop(take(&cache, index)));
            },
        );
        assert!(messages.load(SeqCst) >= 99);
        drop(cache);
        wait_until_gone(&shared);
    });
}
