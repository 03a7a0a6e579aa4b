//! Keeping the dynamic loader busy.

use std::ffi::CString;
use std::fs;

/// Runs `body` while another thread is inside `dlopen` and holds the loader's locks.
///
/// That thread loads a named pipe, so it waits until the pipe's writer has gone.
pub fn beside_a_slow_load<T>(body: impl FnOnce() -> T) -> T {
    let folder = crate::scratch_dir(&format!("slow-load-{}", std::process::id()));
    let path = folder.join("libslow.so");
    let name = CString::new(path.to_str().unwrap()).unwrap();
    // SAFETY: `name` is a C string.
    assert_eq!(unsafe { libc::mkfifo(name.as_ptr(), 0o600) }, 0);
    let loader = std::thread::spawn(move || {
        // SAFETY: as above, and the pipe has no code to run.
        assert!(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }.is_null());
    });
    let writer = fs::File::options().write(true).open(path).unwrap();
    let outcome = body();
    drop(writer);
    loader.join().unwrap();
    fs::remove_dir_all(folder).unwrap();
    outcome
}
