//! What a registrar declares of itself and of its device.

/// What only a registrar can know. The cache's defaults follow it, and where it says nothing the
/// cache assumes nothing.
///
/// ```
/// let nic = mrcache::Capabilities::new().largest_registration(2 << 30).nested_rights();
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Capabilities {
    alignment: usize,
    largest_registration: usize,
    most_registrations: usize,
    lock_charges: usize,
    has_exact_ranges: bool,
    has_nested_rights: bool,
    has_lingering_transfers: bool,
    unpins_at_fork: bool,
    pins_pages: bool,
    has_wide_remote_rights: bool,
    takes_managed_memory: bool,
}

impl Capabilities {
    /// Declares nothing. So does a zero that is given to any of the methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registrations should start and end at multiples of this power of two. The cache rounds
    /// requests out to it, and falls back on less only if the registrar refuses that. A request
    /// that asks to be [uncached](crate::AcquireOptions::uncached) is never rounded.
    pub const fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    /// The registrar is never asked for more bytes than this at once. A longer request fails with
    /// [`ErrorKind::TooLarge`](crate::ErrorKind::TooLarge).
    pub const fn largest_registration(self, bytes: usize) -> Self {
        Self { largest_registration: bytes, ..self }
    }

    /// The device has room for this many registrations, which is then the default of `max_entries`.
    pub const fn most_registrations(self, count: usize) -> Self {
        Self { most_registrations: count, ..self }
    }

    /// The kernel charges each registration to `RLIMIT_MEMLOCK` this many times, as it does once
    /// for each protection domain. The default of `max_bytes` allows for that.
    pub const fn lock_charges(self, times: usize) -> Self {
        Self { lock_charges: times, ..self }
    }

    /// Keys must start and end with the buffer. The cache then rounds and merges nothing, whatever
    /// the alignment, and still keeps the registrations.
    ///
    /// A request that names a remote right is served only by a registration of exactly its bytes, or
    /// by a [pool](crate::Cache::register). Any other may also lie inside an earlier one.
    pub const fn exact_ranges(self) -> Self {
        Self { has_exact_ranges: true, ..self }
    }

    /// A registration can do all that one with fewer rights can. This makes `rights=any` the default.
    pub const fn nested_rights(self) -> Self {
        Self { has_nested_rights: true, ..self }
    }

    /// A transfer that has been posted can still reach the memory after `deregister`, as in io_uring.
    /// An [`Owned`](crate::Owned) that is dropped then leaks its buffer, which could never be freed safely.
    pub const fn lingering_transfers(self) -> Self {
        Self { has_lingering_transfers: true, ..self }
    }

    /// The registrar may be called from a fork handler, because neither it nor its callers hold
    /// one of its locks across a `fork`. This makes `fork=unpin` the default.
    pub const fn unpin_at_fork(self) -> Self {
        Self { unpins_at_fork: true, ..self }
    }

    /// Registering host memory makes each of its pages resident, as it does without on-demand
    /// paging. The cache then backs untouched memory with huge pages from the first miss on.
    /// Otherwise it waits until it has seen the registrar do so.
    pub const fn pins_pages(self) -> Self {
        Self { pins_pages: true, ..self }
    }

    pub(crate) fn is_known_to_pin(self) -> bool {
        self.pins_pages
    }

    /// A peer that gets the key for a part of a device allocation may reach all of it. This makes
    /// `whole_allocations=on` the default.
    pub const fn wide_remote_rights(self) -> Self {
        Self { has_wide_remote_rights: true, ..self }
    }

    /// Its registrations follow [managed memory](crate::MemoryKind::Managed) as that migrates, by
    /// on-demand paging for example. Such memory is then cached, and no longer refused.
    pub const fn managed_memory(self) -> Self {
        Self { takes_managed_memory: true, ..self }
    }

    pub(crate) fn has_wide_remote_rights(self) -> bool {
        self.has_wide_remote_rights
    }

    pub(crate) fn takes_managed_memory(self) -> bool {
        self.takes_managed_memory
    }

    pub(crate) fn unit(self) -> usize {
        self.alignment.max(1)
    }

    pub(crate) fn largest(self) -> usize {
        if self.largest_registration == 0 { usize::MAX } else { self.largest_registration }
    }

    pub(crate) fn most(self) -> Option<usize> {
        Some(self.most_registrations).filter(|most| *most > 0)
    }

    pub(crate) fn charges(self) -> usize {
        self.lock_charges.max(1)
    }

    #[inline]
    pub(crate) fn has_exact_ranges(self) -> bool {
        self.has_exact_ranges
    }

    pub(crate) fn has_nested_rights(self) -> bool {
        self.has_nested_rights
    }

    #[inline]
    pub(crate) fn has_lingering_transfers(self) -> bool {
        self.has_lingering_transfers
    }

    pub(crate) fn unpins_at_fork(self) -> bool {
        self.unpins_at_fork
    }
}
