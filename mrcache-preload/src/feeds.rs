//! Feeding the copies of UCX and libfabric that the program has loaded. A feed that is refused says
//! why in the report, and the program goes on.

use mrcache::Config;
use mrcache_peers::internal::{feed_loaded_libfabric, feed_loaded_ucx};
use mrcache_process::{Library, heap};
use mrcache_report as report;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Each call also checks the hooks, which UCX never asks us to do.
pub(crate) fn ucx(library: Library) {
    let _ = feed_loaded_ucx(library);
}

/// libfabric reads hundreds of parameters through one `function`, and one refusal is enough.
pub(crate) fn libfabric(library: Library, function: usize) {
    static REFUSED: AtomicUsize = AtomicUsize::new(0);
    if REFUSED.load(Relaxed) == function {
        return;
    }
    let is_fed = match Config::from_env() {
        Ok(config) => feed_loaded_libfabric(library, &config).is_ok(),
        Err(why) => {
            report::note_peer("libfabric", heap::text(format_args!("not fed: {why}")));
            false
        }
    };
    if !is_fed {
        REFUSED.store(function, Relaxed);
    }
}
