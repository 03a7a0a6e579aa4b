//! Giving the GPU something to do: copies, a kernel and a captured graph.

use super::{DEFAULT_STREAM, Gpu, NO_FLAGS, code_of};
use anyhow::Result;
use std::ffi::{CStr, c_int, c_void};
use std::time::Duration;

const NOT_READY: c_int = 600;
const SYNC_MEMOPS: u32 = 6;

/// Spins for a number of nanoseconds, and then writes 1 to a byte.
const KERNEL: &CStr = c"
.version 7.0
.target sm_50
.address_size 64
.visible .entry touch(.param .u64 byte, .param .u64 delay) {
    .reg .u64 %byte, %end, %now;
    .reg .pred %early;
    ld.param.u64 %byte, [byte];
    ld.param.u64 %end, [delay];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
spin:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra spin;
    st.u8 [%byte], 1;
    ret;
}";

impl Gpu {
    /// Waits for the default stream.
    pub fn synchronize(&self) -> Result<()> {
        call!(self, "cuStreamSynchronize" | "hipStreamSynchronize", DEFAULT_STREAM)
    }

    /// Makes the copy that the vendors call synchronous.
    pub fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        call!(self, "cuMemcpyDtoD_v2" | "hipMemcpyDtoD", to, from, len)
    }

    /// Whether work is still under way in the default stream. It has ended when this returns.
    pub fn was_busy(&self) -> Result<bool> {
        let code = code_of(call!(self, "cuStreamQuery" | "hipStreamQuery", DEFAULT_STREAM))?;
        self.synchronize().map(|()| code == NOT_READY)
    }

    /// Whether copies have always landed when their call returns. A few are tried, because a
    /// thread that is held up would take an asynchronous one for synchronous.
    pub fn copies_land(&self, to: usize, from: usize, len: usize) -> Result<bool> {
        (0..8).try_fold(true, |all, _| {
            self.copy(to, from, len)?;
            Ok(!self.was_busy()? && all)
        })
    }

    pub fn set_sync_memops(&self, addr: usize) -> Result<()> {
        let on = 1u32;
        call!(
            self,
            "cuPointerSetAttribute" | "hipPointerSetAttribute",
            &raw const on,
            SYNC_MEMOPS,
            addr
        )
    }

    pub fn context_flags(&self) -> Result<u32> {
        let mut flags = 0u32;
        call!(self, "cuCtxGetFlags" | "", &raw mut flags).map(|()| flags)
    }

    pub fn set_context_flags(&self, flags: u32) -> Result<()> {
        call!(self, "cuCtxSetFlags" | "", flags)
    }

    /// Compiles [`KERNEL`] for CUDA.
    pub fn load_kernel(&self) -> Result<usize> {
        let (mut module, mut kernel) = (0usize, 0usize);
        call!(self, "cuModuleLoadData" | "", &raw mut module, KERNEL.as_ptr())?;
        call!(self, "cuModuleGetFunction" | "", &raw mut kernel, module, c"touch".as_ptr())?;
        Ok(kernel)
    }

    /// Starts one thread of the kernel in the default stream.
    pub fn launch(&self, kernel: usize, mut byte: usize, delay: Duration) -> Result<()> {
        let (mut delay, one) = (delay.as_nanos() as u64, 1u32);
        let arguments = [(&raw mut byte).cast::<c_void>(), (&raw mut delay).cast()];
        let (arguments, shared_bytes, extra) = (arguments.as_ptr(), 0u32, 0usize);
        call!(
            self,
            "cuLaunchKernel" | "",
            kernel,
            one,
            one,
            one,
            one,
            one,
            one,
            shared_bytes,
            DEFAULT_STREAM,
            arguments,
            extra
        )
    }

    /// Runs `body` while a new stream is captured into a graph, in the mode in which any thread's
    /// unsafe call spoils the capture. PyTorch captures in that mode.
    pub fn while_capturing(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut stream, mut graph, global_mode) = (0usize, 0usize, 0u32);
        call!(self, "cuStreamCreate" | "", &raw mut stream, NO_FLAGS)?;
        call!(self, "cuStreamBeginCapture_v2" | "", stream, global_mode)?;
        body().and(call!(self, "cuStreamEndCapture" | "", stream, &raw mut graph))
    }
}
