//! The scenarios. They use only calls that a real driver has, unless they ask for a stand-in.

mod absence;
mod beliefs;
mod copies;
mod faults;
mod frees;
mod kinds;
mod layout;
mod mapped;
mod no_memory;
mod reports;
mod slices;
mod threads;

use crate::gpu::Gpu;
use crate::rig::Rig;
use crate::vendor::Vendor;
use anyhow::Result;

pub struct Scenario {
    pub name: &'static str,
    body: Body,
    only: Option<Vendor>,
    /// What the GPU's other users may feel of it. If anything, it runs only when it is named.
    pub harm: Option<&'static str>,
}

enum Body {
    /// Runs on any machine.
    Anywhere(fn(Vendor) -> Result<()>),
    /// Is for a machine where the driver cannot be initialised.
    NoGpu(fn(Vendor) -> Result<()>),
    /// Initialises the driver itself.
    Bare(fn(Vendor) -> Result<()>),
    /// Gets a cache with no background thread, so that no sweep covers for the check on a hit.
    Quiet(fn(&Rig) -> Result<()>),
    /// Gets a cache as it is by default.
    Usual(fn(&Rig) -> Result<()>),
    /// Tries something that the monitors believe of a driver, and prints the driver's answers.
    Belief(fn(&Gpu) -> Result<()>),
}

use Body::{Anywhere, Bare, Belief, NoGpu, Quiet, Usual};

const fn both(name: &'static str, body: Body) -> Scenario {
    Scenario { name, body, only: None, harm: None }
}

const fn cuda(name: &'static str, body: Body) -> Scenario {
    Scenario { name, body, only: Some(Vendor::Cuda), harm: None }
}

const fn hip(name: &'static str, body: Body) -> Scenario {
    Scenario { name, body, only: Some(Vendor::Hip), harm: None }
}

/// The first one is skipped if, and only if, there is no GPU.
pub const SCENARIOS: &[Scenario] = &[
    both("driver", Bare(reports::driver)),
    both("mappings-have-bounds", Belief(beliefs::mappings::have_bounds)),
    both("new-memory-has-new-id", Belief(beliefs::mappings::new_memory)),
    both("remapping-has-new-id", Belief(beliefs::mappings::same_memory)),
    cuda("pool-gives-new-ids", Belief(beliefs::mappings::pool_ids)),
    cuda("only-mappings-have-handles", Belief(beliefs::mappings::handles)),
    cuda("driver-knows-rdma-memory", Belief(beliefs::mappings::rdma_capable)),
    cuda("dma-buf-spans-mappings", Belief(beliefs::mappings::dma_buf_spans)),
    cuda("dma-buf-keeps-freed-memory", Belief(beliefs::mappings::dma_buf_keeps)),
    both("flag-orders-copies", Belief(beliefs::copies::pointer_flag)),
    cuda("mappings-take-no-flag", Belief(beliefs::copies::no_flag_on_mappings)),
    cuda("context-flag-orders-copies", Belief(beliefs::copies::context_flag)),
    cuda("hmm-refuses-userfaultfd", Belief(beliefs::kernels::hmm_refuses))
        .harms("makes a kernel fault on purpose, which the driver logs"),
    cuda("capture-is-undisturbed", Belief(beliefs::kernels::capture)),
    cuda("calls-wait-for-no-kernel", Belief(beliefs::kernels::busy_context))
        .harms("leaves kernels spinning, and fills the launch queue"),
    both("nic-charges-peer-memory", Belief(beliefs::nic::lock_limit)),
    both("nic-recovers-from-full-bar1", Belief(beliefs::nic::full_bar1))
        .harms("fills a small BAR1, which all users of the GPU share"),
    both("nic-names-lacking-rights", Belief(beliefs::nic::rights)),
    both("starts-no-driver", Anywhere(absence::starts_no_driver)),
    both("says-what-is-missing", NoGpu(absence::says_what_is_missing)),
    both("late-driver", Bare(absence::late_driver)),
    both("late-driver-behind-a-lock", Bare(absence::behind_a_lock)),
    both("monitor-by-name", Bare(absence::monitor_by_name)),
    both("classification", Quiet(kinds::classification)),
    both("pinned-host", Quiet(kinds::pinned_host)),
    cuda("malloc-in-kernel", Bare(kinds::malloc_in_kernel))
        .harms("makes a kernel fault if it fails"),
    both("managed", Quiet(kinds::managed)),
    both("managed-if-declared", Bare(kinds::managed_if_declared)),
    both("reported-by-caller", Quiet(kinds::reported)),
    both("mapped-memory", Quiet(mapped::one_mapping)),
    both("mapped-any-segment", Quiet(mapped::any_segment)),
    cuda("mapped-under-one-buffer-id", Quiet(mapped::under_one_buffer_id)),
    cuda("mapped-without-attributes", Bare(mapped::without_attributes)),
    both("mapped-with-hole", Quiet(mapped::hole)),
    both("mapped-overlapping", Quiet(mapped::overlapping)),
    both("mapped-is-unpinned", Usual(mapped::idle_entry)),
    both("expandable-segments", Usual(mapped::expandable_segments)),
    cuda("expandable-segments-dma-buf", Usual(mapped::expandable_with_dma_bufs)),
    cuda("mapped-host-memory", Quiet(mapped::on_host)),
    both("pool", Quiet(kinds::pool)),
    cuda("advice", Quiet(kinds::advice)),
    hip("pool-named", Quiet(kinds::pool_named)),
    hip("foreign-memory", Quiet(kinds::foreign_memory)),
    both("copies-land", Quiet(copies::land)),
    cuda("copies-keep-context-flags", Quiet(copies::keep_context_flags)),
    both("copies-unordered", Quiet(copies::unordered)),
    both("reuse-same-size", Quiet(frees::same_size)),
    both("reuse-other-size", Quiet(frees::other_size)),
    both("free-while-held", Usual(frees::while_held)),
    both("destroyed-context", Quiet(frees::destroyed_context)),
    both("idle-entry-is-unpinned", Usual(frees::idle_entry)),
    both("freed-memory-comes-back", Quiet(frees::comes_back)),
    both("subscriber-hears-free", Quiet(frees::subscriber)),
    both("manual-report", Quiet(frees::manual_report)),
    hip("deallocation-callback", Quiet(frees::callback)),
    cuda("forgets-freed-memory", Quiet(frees::forgets)),
    both("neighbours", Quiet(layout::neighbours)),
    both("merge-inside-allocation", Bare(layout::merge)),
    both("slices-share-a-registration", Quiet(slices::of_allocations)),
    both("slices-keep-remote-rights", Bare(slices::remote_rights)),
    both("slices-without-room", Bare(slices::without_room)),
    cuda("slices-of-a-run", Quiet(slices::of_a_run)),
    cuda("slices-of-a-growing-run", Quiet(slices::of_a_growing_run)),
    both("slices-of-peer-memory", Quiet(slices::of_peer_memory)),
    cuda("slices-after-losing-dma-buf", Quiet(slices::after_losing_dma_buf)),
    cuda("small-hit-in-a-long-run", Bare(slices::small_hit)),
    both("spanning-request", Quiet(layout::spanning)),
    both("two-devices", Quiet(layout::two_devices)),
    cuda("two-vendors", Quiet(layout::two_vendors)),
    both("above-4-gib", Quiet(layout::above_4_gib))
        .harms("takes more than 4 GiB of the GPU's memory"),
    both("dma-buf", Quiet(layout::dma_buf)),
    cuda("no-dma-buf", Quiet(faults::no_dma_buf)),
    both("no-current-context", Quiet(threads::no_current_context)),
    both("churn", Usual(threads::churn)),
    both("churn-at-limit", Bare(threads::churn_at_limit)),
    both("shared-allocation", Quiet(threads::shared_allocation)),
    both("fork", Usual(threads::fork)),
    both("use-after-exit", Bare(faults::use_after_exit)),
    both("shutdown", Quiet(faults::shutdown)),
    both("unknown-error-code", Quiet(faults::unknown_code)),
    both("denied-calls", Quiet(faults::denied_calls)),
    both("no-memory", Bare(no_memory::first_request)),
    both("no-memory-for-errors", Bare(no_memory::errors)),
    both("no-memory-and-no-gpu", NoGpu(no_memory::absence)),
    both("host-hit-asks-no-driver", Quiet(faults::host_hit)),
    both("report-hit-time", Quiet(reports::hit_time)),
];

impl Scenario {
    const fn harms(self, how: &'static str) -> Self {
        Self { harm: Some(how), ..self }
    }

    pub fn is_belief(&self) -> bool {
        matches!(self.body, Belief(_))
    }

    pub fn applies_to(&self, vendor: Vendor, has_gpu: bool) -> bool {
        self.only.is_none_or(|only| only == vendor) && !(has_gpu && matches!(self.body, NoGpu(_)))
    }

    pub fn needs_gpu(&self) -> bool {
        !matches!(self.body, Anywhere(_) | NoGpu(_))
    }

    pub fn run(&self, vendor: Vendor) -> Result<()> {
        match self.body {
            Anywhere(body) | NoGpu(body) | Bare(body) => body(vendor),
            Belief(body) => body(&Gpu::open(vendor)?),
            Quiet(body) => body(&Rig::new(vendor, "background=off")?),
            Usual(body) => body(&Rig::new(vendor, "background=on")?),
        }
    }
}
