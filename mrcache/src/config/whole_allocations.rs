//! The value of the `whole_allocations` option.

use crate::terms::Access;

/// Which requests for device memory are widened to their allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WholeAllocations {
    Off,
    /// Those without remote rights.
    Local,
    On,
}

impl WholeAllocations {
    pub(super) const ALLOWED: &str = "`off`, `local`, `on` or `auto`";

    pub(super) fn parse(value: &str) -> Option<Self> {
        match super::quantity::switch(value) {
            Some(true) => Some(Self::On),
            Some(false) => Some(Self::Off),
            None => (value == "local").then_some(Self::Local),
        }
    }

    pub(super) fn name(self) -> &'static str {
        ["off", "local", "on"][self as usize]
    }

    pub(crate) fn covers(self, access: Access) -> bool {
        self == Self::On || self == Self::Local && !access.is_remote()
    }
}
