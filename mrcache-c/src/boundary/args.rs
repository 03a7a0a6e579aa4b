//! Checking what C passes in, and filling its structs and buffers.

use super::codes::*;
use super::error::Failure;
use super::text::write_cut;
use mrcache::{Access, AddrRange};
use std::ffi::{c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::{ptr, slice};

/// We take a `struct_size` above this to mean that the caller has not initialised the struct.
const MAX_STRUCT_SIZE: usize = 4096;

#[cold]
#[inline(never)]
pub(crate) fn null(name: &str) -> Failure {
    Failure::new(MRCACHE_ERR_NULL_ARGUMENT, format_args!("`{name}` is null"))
}

/// Turns a pointer argument into a reference. If it is null, the error calls it `name`.
///
/// # Safety
/// `pointer` is null or valid for `'a`.
#[inline]
pub(crate) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T, Failure> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// As [`borrow`], for an argument that receives a result. It is first set to `empty`, which is what
/// the caller finds there if the call fails.
///
/// # Safety
/// `pointer` is null or writable for `'a`.
#[inline]
pub(crate) unsafe fn output<'a, T>(
    pointer: *mut T,
    name: &str,
    empty: T,
) -> Result<&'a mut T, Failure> {
    // SAFETY: the caller's promise.
    let place = unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() };
    Ok(place.ok_or_else(|| null(name))?.write(empty))
}

#[inline]
pub(crate) fn access(bits: u32) -> Result<Access, Failure> {
    #[cold]
    #[inline(never)]
    fn unknown(bits: u32) -> Failure {
        let text =
            format_args!("the access rights {bits:#x} have a bit that is no MRCACHE_ACCESS_");
        Failure::new(MRCACHE_ERR_BAD_ACCESS, text)
    }
    Access::from_bits(bits).ok_or_else(|| unknown(bits))
}

/// A range to retire or to listen to. One that would wrap ends with the address space.
pub(crate) fn reach(addr: *const c_void, len: usize) -> AddrRange {
    AddrRange::saturating(addr as usize, len)
}

/// A struct that starts with `struct_size`, and so can grow by whole words.
///
/// # Safety
/// It does start so, all zeroes is a valid value, and it has no padding.
pub(crate) unsafe trait Growable: Copy {
    /// The size of its first version, or of its required fields. It stays when the struct grows.
    const MIN_SIZE: usize;
}

/// How many bytes of the caller's struct this library knows.
///
/// # Safety
/// `pointer` is null, or readable for its `struct_size`.
unsafe fn known_size<T: Growable>(pointer: *const T, name: &str) -> Result<usize, Failure> {
    // SAFETY: the caller's promise.
    let size = *unsafe { borrow(pointer.cast::<usize>(), name) }?;
    let known = size.min(size_of::<T>());
    let problem = if size < T::MIN_SIZE {
        "is too short"
    } else if size > MAX_STRUCT_SIZE || !size.is_multiple_of(align_of::<T>()) {
        "is that of no version"
    } else {
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice::from_raw_parts(pointer.cast::<u8>().add(known), size - known) };
        if bytes.iter().all(|byte| *byte == 0) {
            return Ok(known);
        }
        "takes in fields that this library does not know, and they are not zero"
    };
    let ours = size_of::<T>();
    let text = format_args!("the struct_size {size} of `{name}` {problem}; here it is {ours}");
    Err(Failure::new(MRCACHE_ERR_STRUCT_SIZE, text))
}

/// Copies the caller's struct. Fields that it is too old to have are zero.
///
/// # Safety
/// `pointer` is null, or readable for its `struct_size`.
pub(crate) unsafe fn read_struct<T: Growable>(pointer: *const T, name: &str) -> Result<T, Failure> {
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: both have `known` bytes, and zeroes are valid for the rest.
    unsafe {
        let known = known_size(pointer, name)?;
        if known == size_of::<T>() {
            return Ok(pointer.read()); // The usual case needs no call to `memcpy`.
        }
        ptr::copy_nonoverlapping(pointer.cast::<u8>(), copy.as_mut_ptr().cast(), known);
        Ok(copy.assume_init())
    }
}

/// Fills as much of the caller's struct as both sides know, and leaves its `struct_size`.
///
/// # Safety
/// `pointer` is null, or readable and writable for its `struct_size`.
pub(crate) unsafe fn write_struct<T: Growable>(
    pointer: *mut T,
    name: &str,
    value: T,
) -> Result<(), Failure> {
    const SKIP: usize = size_of::<usize>();
    // SAFETY: both have `known` bytes, which is at least the first field.
    unsafe {
        let known = known_size(pointer, name)?;
        let from = (&raw const value).cast::<u8>().add(SKIP);
        ptr::copy_nonoverlapping(from, pointer.cast::<u8>().add(SKIP), known - SKIP);
    }
    Ok(())
}

/// Writes `text` to the caller's buffer, and fails if it had to be cut.
///
/// # Safety
/// `buffer` is null, or writable for `size` bytes.
pub(crate) unsafe fn write_text(
    buffer: *mut c_char,
    size: usize,
    text: impl Display,
) -> Result<(), Failure> {
    if buffer.is_null() {
        return Err(null("buffer"));
    }
    // SAFETY: the caller's promise.
    match unsafe { write_cut(buffer, size, &text) } {
        needed if needed <= size => Ok(()),
        needed => Err(Failure::new(
            MRCACHE_ERR_TRUNCATED,
            format_args!("the text needs {needed} bytes, and the buffer has {size}"),
        )),
    }
}

/// A caller's `void *`, which the library only hands back.
#[derive(Clone, Copy)]
pub(crate) struct Opaque(*mut c_void);

// SAFETY: the header tells callers on which threads they get it back.
unsafe impl Send for Opaque {}
// SAFETY: as above.
unsafe impl Sync for Opaque {}

impl Opaque {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    #[inline]
    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}
