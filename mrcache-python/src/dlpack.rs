//! Reading a tensor's description through DLPack. The structures are those of its `dlpack.h`.

use crate::daemon::Kept;
use crate::interpreter::GilCell;
use crate::memory::{Memory, Owner, check_rights, not_contiguous};
use crate::types;
use mrcache::{Access, MemoryKind};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};
use pyo3::{ffi, intern};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct VersionedTensor {
    version: [u32; 2],
    context_and_deleter: [usize; 2],
    flags: u64,
    tensor: Tensor,
}

/// A class's function in the C exchange API, which PyTorch has. It runs no Python code, and is many
/// times as quick as PyTorch's `__dlpack__`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Describer(unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int);

#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    unused: [usize; 4],
    describe: Option<Describer>,
}

/// The class of the latest tensor, and its way of describing one.
static LATEST: GilCell<(Py<PyType>, Option<Describer>)> = GilCell::empty();

#[inline(always)]
pub(crate) fn describer(object: &Bound<'_, PyAny>) -> PyResult<Option<Describer>> {
    let known = LATEST.with(object.py(), |(class, describe)| {
        (class.as_ptr().cast() == object.get_type_ptr()).then_some(*describe)
    });
    known.flatten().map_or_else(|| look_up(object.get_type()), Ok)
}

impl Describer {
    /// The object is the one that `describer` was given.
    #[inline(always)]
    pub(crate) fn memory(self, object: &Bound<'_, PyAny>) -> PyResult<Memory> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the function is that of the object's class, and the GIL is held. It sets an
        // exception or fills in the tensor, whose shape and strides last until Python code runs.
        unsafe {
            if self.0(object.as_ptr(), tensor.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            tensor.assume_init_ref().memory(Owner::Object(Kept::new(object.clone())))
        }
    }
}

#[cold]
fn look_up(class: Bound<'_, PyType>) -> PyResult<Option<Describer>> {
    let py = class.py();
    let describe = class.getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?.and_then(|api| {
        let api =
            api.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        let api = api.cast::<ExchangeApi>().as_ptr();
        // SAFETY: a capsule of that name has a table that begins with its version, and lasts for good.
        unsafe { if (*api).version[0] == MAJOR_VERSION { (*api).describe } else { None } }
    });
    drop(LATEST.replace(py, (class.unbind(), describe)));
    Ok(describe)
}

/// Asks through `__dlpack__`. The capsule is never consumed, so it lets go of the tensor by itself.
pub(crate) fn export(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Memory> {
    let exported = types::call(object.py(), "export_tensor", (object,))?;
    let owner =
        Owner::Object(Kept::new((object, &exported).into_pyobject(object.py())?.into_any()));
    let capsule = exported.cast::<PyCapsule>()?;
    if capsule.is_valid_checked(Some(c"dltensor")) {
        let tensor = capsule.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: what a capsule of that name has begins with a tensor.
        return unsafe { tensor.cast::<Tensor>().as_ref().memory(owner) };
    }
    let versioned = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
    // SAFETY: every version begins with its number.
    let major = unsafe { versioned.cast::<u32>().read() };
    if major != MAJOR_VERSION {
        return Err(PyValueError::new_err(format!("version {major} of DLPack is not supported")));
    }
    // SAFETY: this version has that layout.
    let versioned = unsafe { versioned.cast::<VersionedTensor>().as_ref() };
    if versioned.flags & IS_COPIED != 0 {
        return Err(PyValueError::new_err("the tensor exports a copy, and not its own memory"));
    }
    check_rights(versioned.flags & READ_ONLY != 0, access)?;
    // SAFETY: the capsule keeps the shape and the strides.
    unsafe { versioned.tensor.memory(owner) }
}

impl Tensor {
    /// # Safety
    /// `shape` and `strides` are null or have `ndim` numbers.
    #[inline(always)]
    unsafe fn memory(&self, owner: Owner) -> PyResult<Memory> {
        let numbers = |first: *const i64| match usize::try_from(self.ndim) {
            // SAFETY: the caller's promise.
            Ok(ndim) if !first.is_null() => unsafe { slice::from_raw_parts(first, ndim) },
            _ => &[],
        };
        let (shape, strides) = (numbers(self.shape), numbers(self.strides));
        let (mut elements, mut is_contiguous) = (1_i64, true);
        for (axis, &extent) in shape.iter().enumerate().rev() {
            is_contiguous &= extent == 1 || strides.get(axis).is_none_or(|it| *it == elements);
            elements = elements.saturating_mul(extent);
        }
        if !is_contiguous && elements != 0 {
            return Err(not_contiguous());
        }
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        Ok(Memory {
            address: self.data.addr().saturating_add(self.byte_offset as usize),
            nbytes: (elements as usize).saturating_mul(bits).div_ceil(8),
            device: self.device()?,
            owner,
        })
    }

    #[inline(always)]
    fn device(&self) -> PyResult<Option<MemoryKind>> {
        match self.device_type {
            // The processor's memory, and pinned or managed memory, which the cache asks the driver about.
            1 | 3 | 11 | 13 => Ok(None),
            2 => Ok(Some(MemoryKind::Cuda)),
            10 => Ok(Some(MemoryKind::Hip)),
            other => Err(PyValueError::new_err(format!(
                "the tensor is on a device of DLPack's type {other}; only host, CUDA and HIP memory \
                 can be registered"
            ))),
        }
    }
}
