//! An owned buffer is never freed while a device may reach it.

mod recorder;

use mrcache::{
    Access, AcquireOptions, AddrRange, Cache, Capabilities, ErrorKind, Owned, RegistrarError, Spare,
};
use recorder::{Recorder, open, open_declaring};
use std::sync::{Arc, Weak};

const SEND: Access = Access::LOCAL_READ;
const RECEIVE: Access = Access::LOCAL_WRITE;

#[test]
fn an_owned_buffer_crosses_threads_and_awaits_and_is_given_back() {
    fn spawnable<F: Future + Send + 'static>(task: F) -> F {
        task
    }
    let (cache, probe) = open("max_entries=0");
    let mut owned = cache.acquire_owned(vec![1_u32; 5000], RECEIVE).unwrap();
    assert!(owned.handle().range().contains(AddrRange::of(&owned)) && probe.is_live(*owned.key()));
    let task = spawnable(async move {
        std::future::ready(()).await;
        owned[7] = 2;
        owned.into_buffer()
    });
    let finish =
        || std::pin::pin!(task).poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
    let std::task::Poll::Ready(buffer) = std::thread::spawn(finish).join().unwrap() else {
        panic!()
    };
    assert_eq!((buffer[7], probe.live()), (2, 0));

    probe.on_register(|_| Err(RegistrarError::new(libc::EIO, "")));
    let refused = cache.acquire_owned(Arc::<[u32]>::from(buffer), SEND).unwrap_err();
    assert_eq!((refused.error.kind(), refused.buffer[7]), (ErrorKind::RegistrarFailed, 2));
}

type Shared = Owned<Recorder, Arc<[u8]>>;

/// An owned buffer, and a way to see whether it has been freed.
fn watched(cache: &Cache<Recorder>, options: AcquireOptions) -> (Shared, Weak<[u8]>) {
    let buffer = Arc::<[u8]>::from([1; 100]);
    let weak = Arc::downgrade(&buffer);
    (cache.acquire_owned_with(buffer, SEND, options).unwrap(), weak)
}

#[test]
fn a_dropped_buffer_is_freed_just_after_its_registration_has_ended() {
    let (plain, uncached) = (AcquireOptions::new(), AcquireOptions::new().uncached());
    for (settings, options) in
        [("", plain), ("background=off", plain), ("max_entries=0", plain), ("", uncached)]
    {
        let (cache, probe) = open(settings);
        let (owned, buffer) = watched(&cache, options);
        let (other_user, seen) = (owned.handle().clone(), buffer.clone());
        probe.on_deregister(move |_| {
            assert_eq!(seen.strong_count(), 1);
            Ok(())
        });
        drop(owned);
        cache.reclaim().unwrap();
        assert!(buffer.strong_count() == 1 && probe.is_live(*other_user.key()), "{settings}");
        drop(other_user);
        cache.reclaim().unwrap();
        let failed = cache.counters().failed_deregistrations;
        assert_eq!((buffer.strong_count(), probe.live(), failed), (0, 0, 0), "{settings}");
    }
}

#[test]
fn dropped_buffers_are_freed_with_no_further_call_and_after_closing() {
    let (cache, _) = open("");
    let (owned, buffer) = watched(&cache, AcquireOptions::new());
    let again = cache.acquire_owned(buffer.upgrade().unwrap(), SEND).unwrap();
    drop((owned, again));
    testkit::eventually("the background thread frees it", || buffer.strong_count() == 0);

    let (owned, buffer) = watched(&cache, AcquireOptions::new());
    drop((cache, owned));
    assert_eq!(buffer.strong_count(), 0);
}

#[test]
fn a_dropped_buffer_is_never_freed_if_a_device_could_still_reach_it() {
    let lingering = open_declaring(Capabilities::new().lingering_transfers(), "");
    let failing = open("");
    failing.1.on_deregister(|_| Err(RegistrarError::new(libc::EBUSY, "a window is bound")));
    for (cache, probe) in [lingering, failing] {
        let (owned, buffer) = watched(&cache, AcquireOptions::new());
        drop(owned);
        _ = cache.flush();
        // The entry's next life must not free it either.
        probe.on_deregister(|_| Ok(()));
        watched(&cache, AcquireOptions::new()).0.into_buffer();
        drop(cache);
        assert_eq!(buffer.strong_count(), 1);
    }
}

#[test]
fn a_buffer_that_is_given_back_stays_cached_and_passes_through_a_word() {
    let ((cache, probe), mut buffer) = (open(""), Box::new([0_u64; 700]));
    for round in 1..=3 {
        let word = cache.acquire_owned_with(buffer, RECEIVE, AcquireOptions::new().tag(5));
        let word = word.unwrap().into_raw();
        // SAFETY: the word is turned back once.
        let mut owned = unsafe { Owned::<Recorder, Box<[u64; 700]>>::from_raw(word) };
        owned[699] += 1;
        assert_eq!(owned.range(), AddrRange::of(&owned[..]));
        buffer = owned.into_buffer();
        assert_eq!((buffer[699], probe.get().made), (round, 1));
    }
    assert_eq!(probe.get().live[&1].tag(), 5);
}

#[test]
fn a_shared_buffer_gets_no_right_to_write() {
    let ((cache, probe), shared) = (open(""), Arc::<[u8]>::from([1; 100]));
    for access in (0..16).filter_map(Access::from_bits).filter(|access| access.writes()) {
        let refused = cache.acquire_owned(shared.clone(), access).unwrap_err();
        assert!(refused.error.kind() == ErrorKind::Protected && refused.buffer == shared);
        assert!(cache.acquire_owned(&b"constant"[..], access).is_err());
    }
    assert_eq!(probe.get().made, 0);
    cache.acquire_owned(shared, Access::REMOTE_READ).unwrap().into_buffer();
}

#[test]
fn spare_capacity_starts_where_the_elements_end() {
    let ((cache, _), mut buffer) = (open(""), Vec::<u32>::with_capacity(5000));
    buffer.extend([1, 2, 3]);
    let spare = AddrRange::of(buffer.spare_capacity_mut());
    let owned = cache.acquire_owned(Spare(buffer), RECEIVE).unwrap();
    assert!(owned.range() == spare && owned.handle().range().contains(spare));
    assert_eq!(owned.into_buffer().0, [1, 2, 3]);
}

#[test]
fn bytes_can_be_sent_and_only_their_mutable_kind_received_into() {
    let ((cache, _), mut buffer) = (open(""), bytes::BytesMut::with_capacity(9000));
    buffer.extend_from_slice(b"header");
    let spare = AddrRange::of(buffer.spare_capacity_mut());
    let owned = cache.acquire_owned(Spare(buffer), RECEIVE).unwrap();
    assert_eq!(owned.range(), spare);
    let mut owned = cache.acquire_owned(owned.into_buffer().0, RECEIVE).unwrap();
    owned[0] = b'H';
    let refused = cache.acquire_owned(owned.into_buffer().freeze(), RECEIVE).unwrap_err();
    assert_eq!(&cache.acquire_owned(refused.buffer, SEND).unwrap()[..], b"Header");
}
