//! Starts a scenario's ranks, under a watchdog.

use crate::rank::Rank;
use mrcache_window::ThreadGroup;
use std::thread;

pub fn threads(scenario: fn(&Rank)) {
    testkit::isolated(|| {
        for size in [2, 4] {
            thread::scope(|scope| {
                for group in ThreadGroup::ranks(size).unwrap() {
                    scope.spawn(move || scenario(&Rank::new(&group, false)));
                }
            });
        }
    });
}

#[cfg(feature = "mpi")]
pub use under_mpirun::{mpi, split_and_fail_in_one_half};

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::{Rank, thread};
    use mrcache_window::{ErrorKind, Group, MpiGroup};
    use std::ffi::{c_int, c_void};
    use std::process::{self, Command};
    use std::{env, ptr};

    const FINISHED: &str = "this rank has finished";

    // A communicator is a pointer in Open MPI, where the Fortran handle of the world is 0.
    unsafe extern "C" {
        fn MPI_Init_thread(argc: *mut c_int, argv: *mut c_void, want: c_int, got: &mut c_int);
        fn MPI_Finalize();
        fn MPI_Comm_f2c(handle: c_int) -> *mut c_void;
        fn MPI_Comm_split(comm: *mut c_void, color: c_int, key: c_int, new: &mut *mut c_void);
    }

    /// Runs the calling test again under `mpirun`, and there runs the scenario.
    pub fn mpi(scenario: fn(&Rank)) {
        if env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
            return be_a_rank(scenario);
        }
        let test = thread::current().name().unwrap().to_owned();
        for size in [2, 4] {
            let mut mpirun = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpirun"));
            mpirun.args(["-n", &size.to_string()]).arg(env::current_exe().unwrap());
            let output =
                testkit::run(mpirun.args([&test, "--exact", "--nocapture", "--include-ignored"]));
            assert_eq!(output.matches(FINISHED).count(), size, "{output}");
        }
    }

    fn be_a_rank(scenario: fn(&Rank)) {
        // SAFETY: only this thread calls MPI, which is the "funneled" level, 1.
        unsafe {
            assert_eq!(MpiGroup::world().unwrap_err().kind(), ErrorKind::Group);
            MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), 1, &mut 0);
            let world = MpiGroup::world().unwrap();
            scenario(&Rank::new(&world, true));
            MPI_Finalize();
            assert!(world.reduce_min(&mut [0]).is_err());
        }
        println!("{FINISHED}");
        process::exit(0);
    }

    pub fn split_and_fail_in_one_half(world: &Rank) {
        let (is_odd, mut comm) = (world.me % 2 == 1, ptr::null_mut());
        // SAFETY: MPI is running on this thread, and the communicator is never freed.
        let half = unsafe {
            MPI_Comm_split(MPI_Comm_f2c(0), is_odd.into(), 0, &mut comm);
            MpiGroup::new(&comm).unwrap()
        };
        assert_eq!((half.rank(), half.size()), (world.me / 2, world.size / 2));
        let len = if world.me == 1 { usize::MAX } else { 4096 };
        match world.windows.allocate(&half, len, crate::rank::RIGHTS) {
            Ok(window) => assert!(!is_odd && window.free(&half).is_ok()),
            Err(error) => assert!(is_odd && error.rank() == Some(0)),
        }
    }
}
