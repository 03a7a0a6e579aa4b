//! Each scenario runs on 2 and on 4 ranks: as threads, and with the `mpi` feature under `mpirun`,
//! where the pins are real.

mod collective;
mod dynamic;
mod fork;
mod heap;
mod launch;
mod probe;
mod races;
mod rank;
#[cfg(feature = "verbs")]
mod rdma;
mod scale;

macro_rules! scenarios {
    ($($(#[$attribute:meta])* $module:ident::$name:ident,)*) => {
        mod threads {
            $(#[test] $(#[$attribute])* fn $name() {
                crate::launch::threads(crate::$module::$name);
            })*
        }

        #[cfg(feature = "mpi")]
        mod mpi {
            $(#[test] $(#[$attribute])* fn $name() {
                crate::launch::mpi(crate::$module::$name);
            })*

            #[test]
            fn one_rank_meets_a_real_lock_limit() {
                crate::launch::mpi(crate::collective::one_rank_meets_a_real_lock_limit);
            }

            #[test]
            fn a_split_communicator_has_windows_of_its_own() {
                crate::launch::mpi(crate::launch::split_and_fail_in_one_half);
            }
        }
    };
}

scenarios! {
    collective::one_rank_fails,
    collective::a_failure_at_any_step_on_any_ranks_is_the_same_error_everywhere,
    collective::fixed_windows_have_any_size_on_each_rank,
    collective::ranks_that_make_different_calls_are_told_so,
    races::lookup_locks_itself_out,
    races::a_target_stopped_in_mid_update_gives_its_readers_an_error,
    races::readers_race_100_000_attaches_and_detaches,
    dynamic::a_rank_reaches_itself_and_its_peers_straight_after_an_attach,
    dynamic::bad_requests_get_clear_errors_and_the_window_works_on,
    dynamic::an_attach_that_is_overtaken_while_it_registers_is_refused,
    dynamic::offsets_count_from_the_start_of_the_cache_entry,
    dynamic::a_corrupt_or_newer_table_is_refused_and_the_window_works_on,
    dynamic::a_region_outlives_the_freeing_of_its_neighbour,
    #[cfg(feature = "verbs")]
    #[ignore = "needs an RDMA device: cargo xtask guest --test -p mrcache-window --features verbs"]
    rdma::puts_and_gets_go_through_resolved_keys_over_rdma,
}
