//! A hooked call that has yet to reach the kernel. It is on the event path.

use crate::arch;
use crate::arch::link::{Link, Request};
use monitor_core::AddrRange;

/// A call that the program was about to make.
#[derive(Clone, Copy)]
pub(super) struct Pending<'a> {
    request: &'a Request,
    link: &'a Link,
}

impl<'a> Pending<'a> {
    /// # Safety
    ///
    /// The request is one that the program was about to make.
    #[inline(always)]
    pub(super) unsafe fn new(request: &'a Request, link: &'a Link) -> Self {
        Self { request, link }
    }

    #[inline(always)]
    pub(super) fn request(self) -> &'a Request {
        self.request
    }

    #[inline(always)]
    pub(super) fn link(self) -> &'a Link {
        self.link
    }

    /// Makes the call on a `part` of the range that its first two arguments name.
    pub(super) fn proceed_on(self, part: AddrRange) -> isize {
        let mut args = *self.request.args();
        (args[0], args[1]) = (part.start(), part.len());
        Pending { request: &Request::new(self.request.number(), args), link: self.link }.proceed()
    }

    /// Has the site make the call itself, as if it were not hooked. The hook must return the result.
    pub(super) fn leave_to_site(self) -> isize {
        // Another copy that knows the call hears of it, and leaves it too.
        let is_known_to = |next: &&Link| next.hooks(self.request.number());
        self.link.next().filter(is_known_to).map_or(arch::call::LEFT_TO_SITE, |_| self.proceed())
    }

    /// Makes the call, and returns the kernel's raw result. It must be used exactly once.
    #[inline(always)]
    pub(super) fn proceed(self) -> isize {
        // SAFETY: the promise made to `new`.
        unsafe {
            match self.link.next() {
                Some(next) => next.intercept(self.request),
                None => arch::enter_kernel(self.request),
            }
        }
    }
}
