//! How a third party's monitor is found by name.

use crate::Monitor;

/// What [`register_monitor!`](crate::register_monitor) submits.
pub struct Registered(pub &'static dyn Monitor);

inventory::collect!(Registered);

/// Makes a `static` monitor available to the `monitors` option, under its name.
///
/// The linker drops a crate that nothing refers to, and its monitor with it: the program must
/// name the crate somewhere, if only with `use the_crate as _;`.
///
/// The expansion names a target that Rust 1.95 does not know. `#![allow(unexpected_cfgs)]` at the
/// top of the crate silences that warning.
#[macro_export]
macro_rules! register_monitor {
    ($monitor:path) => {
        $crate::inventory::submit!($crate::Registered(&$monitor));
    };
}

/// The monitors added with [`register_monitor!`](crate::register_monitor), in no set order.
pub fn registered_monitors() -> impl Iterator<Item = &'static dyn Monitor> {
    inventory::iter::<Registered>.into_iter().map(|registered| registered.0)
}
