//! The rights of a registration.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

/// What a registration allows. Combine rights with `|`.
///
/// A request that names a remote right is served only by a registration with exactly those remote
/// rights. Whether one with more rights may serve it otherwise is up to the `rights` option.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// The local device may read. Every registration allows this.
    pub const LOCAL_READ: Self = Self(0);
    /// The local device may write.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer may write.
    pub const REMOTE_WRITE: Self = Self(2);
    /// A peer may read.
    pub const REMOTE_READ: Self = Self(4);
    /// A peer may use atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(8);

    /// The rights with these bits, or `None` if one is unknown.
    #[inline]
    pub const fn from_bits(bits: u32) -> Option<Self> {
        if bits < 16 { Some(Self(bits as u8)) } else { None }
    }

    /// The bits, which are those of the C interface.
    #[inline]
    pub const fn bits(self) -> u32 {
        self.0 as u32
    }

    /// The rights of both; `|` for constants.
    #[inline]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether every right in `other` is here.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether a peer gets any right.
    pub const fn is_remote(self) -> bool {
        self.0 & !Self::LOCAL_WRITE.0 != 0
    }

    /// Whether the memory can be changed through the registration.
    pub const fn writes(self) -> bool {
        self.0 & !Self::REMOTE_READ.0 != 0
    }

    /// The rights that a peer gets.
    pub(crate) const fn remote(self) -> Self {
        Self(self.0 & !Self::LOCAL_WRITE.0)
    }

    /// The rights that the local device gets.
    pub(crate) const fn local(self) -> Self {
        Self(self.0 & Self::LOCAL_WRITE.0)
    }
}

/// The rights of each of the requests that one registration serves.
#[derive(Clone, Copy, Default)]
pub(crate) struct AccessSet(u32);

impl AccessSet {
    /// What a registration with `rights` serves. Where rights nest, that includes a request that
    /// leaves out the local right, or all of the remote ones, or both.
    #[inline]
    pub(crate) fn served_by(rights: Access, rights_nest: bool) -> Self {
        let lesser = 1 << rights.remote().0 | 1 << rights.local().0 | 1 << Access::LOCAL_READ.0;
        Self(1 << rights.0 | if rights_nest { lesser } else { 0 })
    }

    /// Every request that asks for no more than `rights`.
    pub(crate) fn within(rights: Access) -> Self {
        Self((0..16).filter(|bits| rights.contains(Access(*bits))).map(|bits| 1 << bits).sum())
    }

    #[inline(always)]
    pub(crate) fn has(self, access: Access) -> bool {
        self.0 >> access.0 & 1 != 0
    }

    #[inline]
    pub(crate) fn members(mut self) -> impl Iterator<Item = Access> {
        std::iter::from_fn(move || {
            let lowest = (self.0 != 0).then(|| Access(self.0.trailing_zeros() as u8));
            self.0 &= self.0.wrapping_sub(1);
            lowest
        })
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    pub(crate) fn bits(self) -> u32 {
        self.0
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for Access {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        *self = self.union(other);
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC"];
        let mut present = (0..).zip(names).filter(|(bit, _)| self.0 >> bit & 1 != 0);
        f.write_str(present.next().map_or("LOCAL_READ", |(_, name)| name))?;
        present.try_for_each(|(_, name)| write!(f, " | {name}"))
    }
}
