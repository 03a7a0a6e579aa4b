//! What the worker is started on, and what it has measured.

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    Bare,
    Ucx,
    /// UCX's page table, with no lock.
    Unlocked,
    C,
    Rust,
    /// With the `cuda` and `hip` features compiled in.
    RustWithGpu,
    /// The same, on the stand-in for the CUDA driver.
    RustWithCuda,
    /// The wheel. The options name the way to get a key.
    Python,
    /// A program that knows nothing of mrcache.
    Stock,
    /// The same under `mrcache-run`.
    Launched,
}

impl Who {
    pub fn is_unmodified(self) -> bool {
        matches!(self, Self::Stock | Self::Launched)
    }

    pub fn has_gpu_features(self) -> bool {
        matches!(self, Self::RustWithGpu | Self::RustWithCuda)
    }
}

/// One start of the worker. Several rows may read their figures from it.
#[derive(Clone, Copy, PartialEq)]
pub struct Job {
    pub who: Who,
    pub options: &'static str,
    pub workload: &'static str,
    pub size: usize,
    pub jemalloc: bool,
}

/// The lowest of each figure over the rounds.
#[derive(Default)]
pub struct Results(pub Vec<(Job, Vec<f64>)>);

impl Results {
    pub fn get(&self, job: Job, figure: usize) -> Option<f64> {
        self.0.iter().find(|(other, _)| *other == job)?.1.get(figure).copied()
    }
}
