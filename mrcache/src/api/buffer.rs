//! What an [`Owned`](crate::Owned) can own.
#![expect(unsafe_code, reason = "a buffer promises that its memory stays")]

use bytemuck::AnyBitPattern;
use monitor_core::AddrRange;
use std::sync::Arc;

/// Memory that stays where it is for as long as its owner lives.
///
/// | buffer | a device may |
/// |---|---|
/// | `Vec<T>`, `Box<[T]>`, `Box<[T; N]>`, `&'static mut [T]`, `BytesMut`, and [`Spare`] capacity | read and write |
/// | `Arc<[T]>`, `&'static [T]`, `Bytes` | only read |
///
/// A device writes any bytes, so what it may write has elements that are [`AnyBitPattern`].
/// `Bytes` and `BytesMut` need the cargo feature `bytes`.
///
/// # Safety
/// The bytes in [`range`](Self::range) are given to nobody else until the buffer is dropped. The range
/// stays the same when the buffer is moved, and whatever is done through a shared reference to it
/// or through `DerefMut`. If it [`IS_WRITABLE`](Self::IS_WRITABLE), no other owner can read those
/// bytes as immutable, and they may take any value.
pub unsafe trait Buffer: Send + 'static {
    /// Whether a device may write to it.
    const IS_WRITABLE: bool;

    /// The bytes to register.
    fn range(&self) -> AddrRange;
}

/// The capacity beyond the length of a `Vec` or a `BytesMut`, to receive into without filling it
/// first. When the transfer has ended, take the buffer back and extend it with `set_len`.
#[derive(Debug)]
pub struct Spare<B>(pub B);

/// Implements the trait for owners of a slice.
macro_rules! slices {
    (writable: $is_writable:literal; $($(#[$only:meta])* [$($bounds:tt)*] $buffer:ty,)*) => {$(
        $(#[$only])*
        // SAFETY: it points to its slice, which only the shared ones have in common with others.
        unsafe impl<$($bounds)*> Buffer for $buffer {
            const IS_WRITABLE: bool = $is_writable;

            #[inline]
            fn range(&self) -> AddrRange {
                AddrRange::of(&self[..])
            }
        }
    )*};
}

slices! {
    writable: true;
    [T: AnyBitPattern + Send] Vec<T>,
    [T: AnyBitPattern + Send] Box<[T]>,
    [T: AnyBitPattern + Send, const N: usize] Box<[T; N]>,
    [T: AnyBitPattern + Send] &'static mut [T],
    #[cfg(feature = "bytes")] [] bytes::BytesMut,
}

slices! {
    writable: false;
    [T: Send + Sync + 'static] Arc<[T]>,
    [T: Sync] &'static [T],
    #[cfg(feature = "bytes")] [] bytes::Bytes,
}

#[inline]
fn beyond<T>(filled: &[T], capacity: usize) -> AddrRange {
    AddrRange::saturating(AddrRange::of(filled).end(), (capacity - filled.len()) * size_of::<T>())
}

// SAFETY: the vector owns its capacity, which only a mutable reference can change.
unsafe impl<T: AnyBitPattern + Send> Buffer for Spare<Vec<T>> {
    const IS_WRITABLE: bool = true;

    #[inline]
    fn range(&self) -> AddrRange {
        beyond(&self.0, self.0.capacity())
    }
}

#[cfg(feature = "bytes")]
// SAFETY: as for a vector.
unsafe impl Buffer for Spare<bytes::BytesMut> {
    const IS_WRITABLE: bool = true;

    #[inline]
    fn range(&self) -> AddrRange {
        beyond(&self.0, self.0.capacity())
    }
}
