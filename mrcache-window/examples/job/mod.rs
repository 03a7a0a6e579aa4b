//! Starts and ends MPI, which a real program does through its own binding.

use mrcache_window::MpiGroup;
use std::error::Error;
use std::ffi::{c_char, c_int};
use std::{process, ptr};

unsafe extern "C" {
    fn MPI_Init(argc: *mut c_int, argv: *mut *mut *mut c_char) -> c_int;
    fn MPI_Finalize() -> c_int;
}

pub fn run(body: impl FnOnce(&MpiGroup) -> Result<(), Box<dyn Error>>) {
    // SAFETY: MPI is started once, and only this thread calls it.
    let world = unsafe {
        MPI_Init(ptr::null_mut(), ptr::null_mut());
        MpiGroup::world()
    };
    if let Err(error) = world.map_err(Into::into).and_then(|world| body(&world)) {
        eprintln!("error: {error}");
        process::exit(1); // `mpirun` ends the other ranks.
    }
    // SAFETY: as above.
    unsafe { MPI_Finalize() };
}
