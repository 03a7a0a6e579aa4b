//! A few functions to call, which are added without a lock and never taken out.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// Up to eight functions that take an `A`. The places are filled from the front.
pub struct Listeners<A>([AtomicPtr<()>; 8], PhantomData<fn(A)>);

impl<A: Copy> Listeners<A> {
    /// Makes one that has no function yet.
    #[expect(clippy::new_without_default, reason = "it is made in constants")]
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; _], PhantomData)
    }

    /// Adds `listener`, unless it is there already. Returns `false` if there is no room.
    pub fn add(&self, listener: fn(A)) -> bool {
        let listener = listener as *mut ();
        self.0.iter().any(|place| {
            let taken_by = place.compare_exchange(null_mut(), listener, AcqRel, Acquire).err();
            taken_by.is_none_or(|other| other == listener)
        })
    }

    /// Calls each of them. That is safe on the event path if they are.
    #[inline]
    pub fn call(&self, argument: A) {
        for listener in self.0.iter().map(|it| it.load(Acquire)).take_while(|it| !it.is_null()) {
            // SAFETY: only `add` stores, and it stores such a function.
            let listener = unsafe { std::mem::transmute::<*mut (), fn(A)>(listener) };
            listener(argument);
        }
    }
}
