//! What runs in place of a hooked system call. On the event path: it only records.
//!
//! No frame that is live during the system call has a destructor, so a signal handler may
//! unwind or jump out of it. The call has then not returned, and gets no notice after it.

use crate::call::{IS_HOOKED, NUMBER_LIMIT};
use crate::kernel::Request;
use crate::{arch, changes};

type Intercept = unsafe extern "C-unwind" fn(&Request, &Link) -> isize;

/// Lies right before each trampoline. The stubs read it, and so does another copy of this
/// library that finds the site taken: it puts a link of its own in front.
#[repr(C)]
pub(crate) struct Link {
    magic: [u8; 16],
    pub(crate) stub: usize,
    pub(crate) intercept: Intercept,
    pub(crate) is_hooked: &'static [bool; NUMBER_LIMIT],
    /// The address in libc after the system call.
    pub(crate) resume: usize,
    next: Option<&'static Link>,
}

/// Changes whenever `Link`, `Request` or the set of hooked calls does.
const MAGIC: [u8; 16] = *b"mrcache hook v1\0";

impl Link {
    pub(crate) fn new(resume: usize, next: Option<&'static Link>) -> Self {
        let stub = arch::stub as *const () as usize;
        Self { magic: MAGIC, stub, intercept, is_hooked: &IS_HOOKED, resume, next }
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

    /// Whether this copy of the library is on the chain.
    pub(crate) fn reaches_us(&self) -> bool {
        std::iter::successors(Some(self), |link| link.next)
            .any(|link| std::ptr::eq(link.is_hooked, &IS_HOOKED))
    }
}

/// A call that the program was about to make.
#[derive(Clone, Copy)]
pub(crate) struct Pending<'a> {
    request: &'a Request,
    link: &'a Link,
}

impl<'a> Pending<'a> {
    #[inline(always)]
    pub(crate) fn request(self) -> &'a Request {
        self.request
    }

    /// Makes the call, and returns the kernel's raw result. It must be used exactly once.
    #[inline(always)]
    pub(crate) fn proceed(self) -> isize {
        // SAFETY: the promise made to `intercept`.
        unsafe {
            match self.link.next {
                Some(next) => (next.intercept)(self.request, next),
                None => arch::enter_kernel(self.request),
            }
        }
    }
}

/// # Safety
///
/// The request is one that the program was about to make.
unsafe extern "C-unwind" fn intercept(request: &Request, link: &Link) -> isize {
    changes::observe(Pending { request, link })
}
