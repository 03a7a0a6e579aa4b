//! Who gets and who drops a published value.

use mrcache_process::{Freed, Published};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

#[test]
fn racing_threads_agree_on_one_successor_and_the_owner_drops_it() {
    let witness = Arc::new(());
    let place = Published::new(Box::new((0, witness.clone())));
    let first = place.get();
    let winners: Vec<usize> = thread::scope(|scope| {
        let (place, witness) = (&place, &witness);
        let race =
            |id| scope.spawn(move || place.succeed(first, Box::new((id, witness.clone()))).0);
        (1..5).map(race).collect::<Vec<_>>().into_iter().map(|it| it.join().unwrap()).collect()
    });
    assert!(winners[0] != 0 && winners == [winners[0]; 4]);
    assert_eq!(place.get_or_set(Box::new((9, witness.clone()))).0, winners[0]);
    assert_eq!((first.unwrap().0, Arc::strong_count(&witness)), (0, 3));
    drop(place);
    assert_eq!(Arc::strong_count(&witness), 2, "only the replaced value is left");
}

#[test]
fn a_replaced_value_is_freed_after_its_reader_has_left() {
    let (witness, inside) = (Arc::new(()), Barrier::new(2));
    let place = Published::<_, Freed>::freeing();
    assert!(place.replace_and_free(Some(Box::new(witness.clone())), Duration::ZERO));
    thread::scope(|scope| {
        scope.spawn(|| {
            place.read(|_| {
                inside.wait();
                testkit::eventually("it is replaced", || place.read(|it| it.is_none()).unwrap());
                thread::sleep(Duration::from_millis(20));
                assert_eq!(Arc::strong_count(&witness), 2);
            })
        });
        inside.wait();
        assert!(place.replace_and_free(None, Duration::MAX));
        assert_eq!(Arc::strong_count(&witness), 1);
    });
}
