//! Why a range has no second mapping.

use std::{error, fmt};

/// Why a [`SecondMapping`](crate::SecondMapping) cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// The memory is a device's.
    Device,
    /// The mapping is private or has hugetlb pages, so it can be made again only from its file, and
    /// nothing leads to that.
    NoDescriptor,
    /// It is a private mapping of a hugetlb file with holes, which a second mapping would fill.
    PrivateHugePages,
    /// The range runs from hugetlb pages into another mapping, which needs Linux 5.16.
    AcrossHugePages,
    /// Part of the range is not mapped, cannot be read, or lies beyond the end of its file.
    NoPages,
    /// The process cannot read its own list of mappings or its page table in `/proc`.
    NoProc,
    /// Second mappings already take their share of `vm.max_map_count`. Dropping one makes room.
    TooMany,
    /// The kernel has refused a mapping or a thread.
    Refused,
    /// The file has to be opened on a thread, which cannot start while the dynamic loader is busy.
    LoaderIsBusy,
}

macro_rules! or_trust {
    ($text:literal) => {
        concat!($text, ", or set `trust_files=on` if no process truncates it or discards its pages")
    };
}

impl Obstacle {
    /// The cause and its cure, as text for a person.
    pub const fn reason(self) -> &'static str {
        match self {
            Self::Device => "the memory is a device's",
            Self::NoDescriptor => or_trust!(
                "the memory is a private mapping of a file, or shared hugetlb pages, and no path or \
                 descriptor leads to it; map it from a descriptor that stays open"
            ),
            Self::PrivateHugePages => or_trust!(
                "the memory is a private mapping of a hugetlb file, and checking it would take each \
                 huge page twice; map it shared or anonymous"
            ),
            Self::AcrossHugePages => or_trust!(
                "the request runs from a hugetlb file into another mapping, and checking that needs \
                 Linux 5.16; ask for each mapping separately"
            ),
            Self::NoPages => {
                "part of the range is not mapped, cannot be read, or lies beyond the end of its file"
            }
            Self::NoProc => or_trust!(
                "the memory is shared or has a file, and /proc/self/pagemap cannot be read; mount \
                 /proc, call prctl(PR_SET_DUMPABLE, 1) after a change of user or capabilities"
            ),
            Self::TooMany => or_trust!(
                "the memory is shared or has a file, and checking more of it would take over a \
                 quarter of the process's mappings; raise vm.max_map_count"
            ),
            Self::Refused => or_trust!(
                "the memory is shared or has a file, and the kernel refused the second mapping that \
                 checks it; raise `ulimit -v`, `ulimit -l` or vm.max_map_count"
            ),
            Self::LoaderIsBusy => {
                "the memory's file cannot be opened while the dynamic loader is busy; try again"
            }
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason())
    }
}

impl error::Error for Obstacle {}
