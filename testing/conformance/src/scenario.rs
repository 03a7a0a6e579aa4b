//! The rows of the matrix.

use crate::monitor_set::MonitorSet;
use crate::outcome::Outcome;
use crate::route::Route;
use crate::way::Way;
use crate::ways;

/// A way for pages to change, by one route.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub(crate) way: &'static Way,
    pub(crate) route: Route,
}

impl Scenario {
    /// Every scenario.
    pub fn all() -> impl Iterator<Item = Self> {
        let ways = ways::GROUPS.iter().flat_map(|(_, ways)| *ways);
        ways.flat_map(|way| way.routes.iter().map(move |&route| Self { way, route }))
    }

    /// Its name in filters and in the grid.
    pub fn name(&self) -> String {
        match self.way.routes {
            [_] => self.way.name.into(),
            _ => format!("{}/{}", self.way.name, self.route.name()),
        }
    }

    /// What must come of it on this machine's kernel.
    pub fn expected(&self, set: &MonitorSet) -> Outcome {
        let linux = mrcache_process::kernel_version().unwrap_or_default();
        self.way.expected(self.route, set, linux)
    }
}
