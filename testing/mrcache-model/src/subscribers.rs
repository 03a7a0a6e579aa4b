//! Models of unsubscribing.

use crate::check;
use crate::member::Member;
use crate::readers::Readers;
use crate::sync::wait_until;
use loom::thread::spawn;

const GENERATION: u64 = 1 << 22;
/// A reader's name has to be even.
const NAME: usize = 2;

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

#[test]
fn no_callback_begins_once_unsubscribing_has_found_it_idle() {
    let model = || {
        let member = leak(Member::new(7));
        // SAFETY: this is the only dispatch thread.
        let dispatch = spawn(|| unsafe { member.run(GENERATION, |it| assert_eq!(*it, 7)) });
        member.close();
        wait_until(|| !member.is_running_in(GENERATION));
        // SAFETY: it is closed, and nobody runs it inline.
        assert_eq!(unsafe { member.take() }, Some(7));
        assert_eq!(dispatch.join().unwrap(), None);
    };
    check(model, &["member's look"]);
}

#[test]
fn a_callback_that_is_not_waited_for_is_dropped_once() {
    let model = || {
        let member = leak(Member::new(7));
        // SAFETY: this is the only dispatch thread.
        let dispatch = spawn(|| unsafe { member.run(GENERATION, |_| loom::thread::yield_now()) });
        member.close();
        // SAFETY: it is closed, and nobody runs it inline.
        let taken = unsafe { member.take() };
        let orphan = dispatch.join().unwrap();
        assert_eq!(taken.xor(orphan), Some(7));
    };
    check(model, &["closer's look"]);
}

#[test]
fn a_named_reader_is_waited_for_and_an_abandoned_one_is_not() {
    let model = || {
        let (readers, member) = (leak(Readers::default()), leak(Member::new(7)));
        let event = spawn(|| {
            let reading = readers.enter_as(NAME).expect("a place is free");
            // SAFETY: we are one of the readers.
            unsafe { member.run_inline(|it| assert_eq!(*it, 7)) };
            std::mem::forget(reading);
            readers.let_out(NAME);
        });
        member.close();
        readers.wait();
        // SAFETY: it is closed, and the readers have left.
        assert_eq!(unsafe { member.take() }, Some(7));
        event.join().unwrap();
    };
    check(model, &["reader's fence", "writer's fence"]);
}
