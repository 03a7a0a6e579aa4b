"""An array on the stand-in for CUDA's driver, which exports itself as CuPy's do."""

import ctypes
from ctypes import (
    byref,
    c_char_p,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
)

CUDA, MANAGED, UNSIGNED = 2, 13, 1
driver = ctypes.CDLL("libcuda.so.1")
assert driver.cuInit(0) == 0
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
NAME = b"dltensor"


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("type", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("rest", c_uint64 * 4),
    )


class DeviceArray:
    def __init__(self, nbytes, device, is_managed=False):
        context, address = c_void_p(), c_uint64()
        assert driver.cuDevicePrimaryCtxRetain(byref(context), device) == 0
        assert driver.cuCtxPushCurrent_v2(context) == 0
        if is_managed:
            assert driver.cuMemAllocManaged(byref(address), c_size_t(nbytes), 1) == 0
        else:
            assert driver.cuMemAlloc_v2(byref(address), c_size_t(nbytes)) == 0
        self.address, self.device = address.value, (MANAGED if is_managed else CUDA, device)
        shape = (c_int64 * 1)(nbytes // 2)
        self.tensor = ManagedTensor(address, self.device, 1, (UNSIGNED, 16), 1, shape)

    def __del__(self):
        assert driver.cuMemFree_v2(c_uint64(self.address)) == 0
        assert driver.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
        assert driver.cuDevicePrimaryCtxRelease_v2(self.device[1]) == 0

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream, max_version, copy):
        assert (stream, copy) == (-1, False)
        return new_capsule(ctypes.addressof(self.tensor), NAME, None)
