//! A hooked call leaves every register as the bare instruction does.

use super::native;
use crate::patch::{self, text};
use crate::sys::loader::with_code_at_rest;
use crate::sys::wrappers::Wrappers;
use monitor_core::{AddrRange, Event, InlineSubscriber, subscribe_inline};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Words of registers. A probe's first three are the arguments of `madvise`.
pub(super) type State = [u64; 256];

struct Vandal(AtomicUsize);

// SAFETY: it counts, and overwrites the registers that any function may.
unsafe impl InlineSubscriber for Vandal {
    fn on_event(&self, _: Event) {
        self.0.fetch_add(1, SeqCst);
        unsafe { native::trash() };
    }
}

pub(super) fn hook_this_program() {
    let wrappers = Wrappers::find().unwrap();
    let patched = with_code_at_rest(|mappings| {
        let ours = text::resident(mappings, [native::probe as *const () as usize])?;
        Ok(unsafe { patch::apply(&ours, &wrappers.entries(), mappings) }?)
    });
    patched.unwrap();
}

#[test]
fn the_stub_keeps_every_register() {
    testkit::isolated(|| {
        let page = testkit::Pages::new(1);
        let run_all = || -> Vec<State> {
            let mut random = fastrand::Rng::with_seed(1);
            // At an odd address the call fails.
            let run = |round: usize| {
                let (mut input, mut output) = ([(); 256].map(|()| random.u64(..)), [0; 256]);
                let args = [page.addr + round % 2, 1, libc::MADV_DONTNEED as usize];
                input[..3].copy_from_slice(&args.map(|arg| arg as u64));
                unsafe { native::probe(&input, &mut output) };
                assert_eq!(output[0] == 0, round.is_multiple_of(2));
                assert_eq!(output[native::VECTORS], input[native::VECTORS]);
                output
            };
            (0..32).map(run).collect()
        };
        let unhooked = run_all();

        hook_this_program();
        let vandal = Arc::new(Vandal(0.into()));
        let range = AddrRange::saturating(page.addr, page.len);
        let _subscription = subscribe_inline(range, vandal.clone()).unwrap();
        assert_eq!(run_all(), unhooked);
        assert_eq!(vandal.0.load(SeqCst), unhooked.len());
    });
}
