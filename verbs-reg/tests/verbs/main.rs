//! The ignored tests need an RDMA device. Run them with `cargo test -p verbs-reg -- --ignored`
//! where there is one, and with `cargo xtask guest --test -p verbs-reg` elsewhere.
#![allow(unexpected_cfgs, reason = "the expansion of `register_monitor!` names a newer target")]

mod calls;
mod cancelling;
mod declared;
mod device_memory;
mod fork_init;
mod lifetime;
mod lock_limit;
mod missing;
mod no_memory;
mod parallel;
mod providers;
mod retirement;
mod rig;
mod rights;
mod stand_in;
