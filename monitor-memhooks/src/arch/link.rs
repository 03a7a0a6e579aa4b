//! What a trampoline, the stub and the hook hand to each other. It is on the event path.
//!
//! A process may hold several copies of this library, which share each patched site. So the
//! layouts here are a contract between copies, and `MAGIC` is its version.

use super::call::{IS_HOOKED, NUMBER_LIMIT};
use std::mem::offset_of;
use std::sync::atomic::AtomicBool;

/// A system call's registers, as the stub has saved them.
#[repr(C)]
pub(crate) struct Request {
    args: [usize; 6],
    number: usize,
}

impl Request {
    #[cfg(target_arch = "x86_64")]
    pub(super) const NUMBER_AT: usize = offset_of!(Self, number);

    #[inline(always)]
    pub(crate) fn new(number: usize, args: [usize; 6]) -> Self {
        Self { args, number }
    }

    #[inline(always)]
    pub(crate) fn number(&self) -> usize {
        self.number
    }

    #[inline(always)]
    pub(crate) fn args(&self) -> &[usize; 6] {
        &self.args
    }
}

/// The function that runs in place of a hooked call. It returns what the kernel would.
pub(crate) type Intercept = unsafe extern "C-unwind" fn(&Request, &Link) -> isize;

/// Lies right before each trampoline. The stubs read it, and so does another copy of this
/// library that finds the site taken: it puts a link of its own in front.
#[repr(C)]
pub(crate) struct Link {
    magic: [u8; 16],
    stub: usize,
    /// What the stub calls: `intercept`, or a function that keeps more registers around that.
    entry: Intercept,
    intercept: Intercept,
    is_hooked: &'static [AtomicBool; NUMBER_LIMIT],
    /// The address after the system call.
    resume: usize,
    next: Option<&'static Link>,
}

/// Changes whenever `Link` or `Request` does. A copy passes on the calls that it does not know.
const MAGIC: [u8; 16] = *b"mrcache hook v2\0";

impl Link {
    /// The offsets of the fields, for the code that is written in assembly.
    pub(super) const STUB_AT: usize = offset_of!(Self, stub);
    pub(super) const ENTRY_AT: usize = offset_of!(Self, entry);
    #[cfg(target_arch = "x86_64")]
    pub(super) const INTERCEPT_AT: usize = offset_of!(Self, intercept);
    pub(super) const IS_HOOKED_AT: usize = offset_of!(Self, is_hooked);
    pub(super) const RESUME_AT: usize = offset_of!(Self, resume);

    pub(crate) fn new(
        stub: usize,
        entry: Intercept,
        intercept: Intercept,
        resume: usize,
        next: Option<&'static Link>,
    ) -> Self {
        Self { magic: MAGIC, stub, entry, intercept, is_hooked: &IS_HOOKED, resume, next }
    }

    /// The link at `addr`, if there is one.
    ///
    /// # Safety
    ///
    /// A link's worth of bytes is readable there.
    pub(crate) unsafe fn at(addr: usize) -> Option<&'static Self> {
        // SAFETY: the caller's promise. What starts with the magic is a link, and is never unmapped.
        unsafe {
            (addr.is_multiple_of(align_of::<Self>()) && *(addr as *const [u8; 16]) == MAGIC)
                .then(|| &*(addr as *const Self))
        }
    }

    /// The address after the system call.
    #[inline(always)]
    pub(crate) fn resume(&self) -> usize {
        self.resume
    }

    /// The link of the copy that had the site before this one's did.
    #[inline(always)]
    pub(crate) fn next(&self) -> Option<&'static Link> {
        self.next
    }

    /// Hands the call to this link's copy of the library, which makes it.
    ///
    /// # Safety
    ///
    /// The request is one that the program was about to make.
    #[inline(always)]
    pub(crate) unsafe fn intercept(&self, request: &Request) -> isize {
        // SAFETY: the caller's promise.
        unsafe { (self.intercept)(request, self) }
    }

    /// Whether this link's copy of the library hooks the call with this number.
    pub(crate) fn hooks(&self, number: usize) -> bool {
        let flag = self.is_hooked.get(number as u32 as usize);
        flag.is_some_and(|it| it.load(std::sync::atomic::Ordering::Relaxed))
    }

    /// Whether this copy of the library is on the chain.
    pub(crate) fn reaches_us(&self) -> bool {
        std::iter::successors(Some(self), |link| link.next)
            .any(|link| std::ptr::eq(link.is_hooked, &IS_HOOKED))
    }
}
