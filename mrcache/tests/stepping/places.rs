//! Stopping a thread at each instruction, but only for the first few times that it gets there.
//!
//! A step costs a trap, and a flush takes five million of them to look at the table's empty slots.
//! So once a loop has shown no new instruction for a long time, the function that has the loop
//! runs freely: its return address is replaced by that of a breakpoint, where stepping resumes.

use crate::stepping::{TRAP_FLAG, step_through};
use libc::{REG_EFL, REG_RIP, REG_RSP};
use std::cell::RefCell;

const STOPS_AT_A_PLACE: u8 = 2;
/// A loop runs freely after this many steps without a stop.
const PATIENCE: usize = 50_000;
const LONGEST_INSTRUCTION: usize = 15;

/// The handler interrupts the allocator, so nothing here may grow.
struct Walk {
    stop: fn(),
    visits: Vec<u8>,
    /// The instruction and the stack pointer of the step before.
    before: (usize, usize),
    /// Where each call that is under way keeps its return address.
    calls: Vec<usize>,
    steps_since_stop: usize,
    /// The fewest calls that were under way in the second half of those steps.
    loop_depth: usize,
    /// Where the function that runs freely would have returned to.
    resume_at: usize,
}

thread_local!(static WALK: RefCell<Option<Walk>> = const { RefCell::new(None) });

#[unsafe(naked)]
extern "C" fn breakpoint() {
    std::arch::naked_asm!("int3")
}

impl Walk {
    fn follow_calls(&mut self, place: usize, stack: usize) {
        // SAFETY: it is the top of this thread's stack.
        let top = unsafe { *(stack as *const usize) };
        let (last_place, last_stack) = std::mem::replace(&mut self.before, (place, stack));
        let follows_last = (1..=LONGEST_INSTRUCTION).contains(&top.wrapping_sub(last_place));
        if stack + 8 == last_stack && follows_last && top != place {
            assert!(self.calls.len() < self.calls.capacity());
            self.calls.push(stack);
        }
        while self.calls.pop_if(|call| *call < stack).is_some() {}
    }

    fn step(&mut self, registers: &mut [libc::greg_t]) {
        let breakpoint = breakpoint as *const () as usize;
        if registers[REG_RIP as usize] as usize == breakpoint + 1 {
            registers[REG_RIP as usize] = self.resume_at as i64;
            registers[REG_EFL as usize] |= TRAP_FLAG;
            self.steps_since_stop = 0;
        }
        let place = registers[REG_RIP as usize] as usize;
        self.follow_calls(place, registers[REG_RSP as usize] as usize);
        let index = place % self.visits.len();
        if self.visits[index] < STOPS_AT_A_PLACE {
            self.visits[index] += 1;
            self.steps_since_stop = 0;
            return (self.stop)();
        }
        self.steps_since_stop += 1;
        let has_settled = self.steps_since_stop > PATIENCE / 2;
        self.loop_depth = self.calls.len().min(if has_settled { self.loop_depth } else { !0 });
        if self.steps_since_stop == PATIENCE {
            let return_address = self.calls[self.loop_depth - 1] as *mut usize;
            // SAFETY: that call is under way, and the breakpoint goes on where it would have.
            self.resume_at = unsafe { return_address.replace(breakpoint) };
            registers[REG_EFL as usize] &= !TRAP_FLAG;
        }
    }
}

/// Runs `body`, and calls `stop` from a signal handler at each instruction that is still new.
pub fn stop_at_each(stop: fn(), body: impl FnOnce()) {
    extern "C" fn step(_: libc::c_int, _: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        WALK.with_borrow_mut(|walk| walk.as_mut().unwrap().step(&mut context.uc_mcontext.gregs));
    }
    WALK.set(Some(Walk {
        stop,
        visits: vec![0; 1 << 22],
        before: (0, 0),
        calls: Vec::with_capacity(1024),
        steps_since_stop: 0,
        loop_depth: 0,
        resume_at: 0,
    }));
    step_through(step, body);
}
