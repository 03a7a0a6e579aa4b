//! The rows and columns of the report.

use super::job::Who;
use super::section::{Base, Column, Row, Section, row};

/// The label of a row that goes with the one before it.
const PINNED: &str = "... MiB pinned";
const BOTH: &str = "monitors=memhooks+uffd";

const BARE: Column = Column("bare", Who::Bare, "", 1);
const UCX: Column = Column("UCX", Who::Ucx, "", 1);
const HIT: Row = row("hit, 1,000 entries", "hit", 1000);
const MISS: Row = row("map, miss, unmap", "map-miss-unmap", 0).base(Base::Included);

const C: Column = Column("C", Who::C, "", 1);

pub const SECTIONS: &[Section] = &[
    Section {
        title: "Hits on one thread, through C, in nanoseconds",
        columns: &[UCX, Column("unlocked", Who::Unlocked, "", 1), C],
        ratios: &[("unlocked / C", 1, 2), ("UCX / C", 0, 2)],
        rows: &[
            row("packed buffers, 1 in flight", "in-order", 1),
            row("packed buffers, 16 in flight in order", "in-order", 16),
            row("packed buffers, 128 in flight in order", "in-order", 128),
            row("packed buffers, 1,024 in flight in order", "in-order", 1024),
            row("packed buffers, 16 in flight in any order", "any-order", 16),
            row("packed buffers, 1,024 in flight in any order", "any-order", 1024),
            row("packed small buffers that share pages", "small", 1),
            row("spaced entries, 1", "spaced", 1),
            row("spaced entries, 1,000", "spaced", 1000),
            row("spaced entries, 100,000", "spaced", 100_000),
        ],
    },
    super::calls::EACH_CALL,
    super::calls::ON_ONE_ENTRY,
    Section {
        title: "A key from Python, beside a dictionary of addresses, in nanoseconds",
        columns: &[
            Column("dictionary", Who::Python, "dictionary", 1),
            Column("acquire", Who::Python, "acquire", 1),
            Column("with", Who::Python, "with", 1),
        ],
        ratios: &[("acquire / dictionary", 1, 0), ("with / dictionary", 2, 0)],
        rows: &[
            row("python: 100 NumPy arrays", "numpy", 100),
            row("python: 100 PyTorch tensors", "torch", 100),
        ],
    },
    Section {
        title: "Handles that another thread releases, in nanoseconds",
        columns: &[UCX, C],
        ratios: &[("UCX / C", 0, 1)],
        rows: &[row("packed buffers, with a progress thread", "progress-thread", 0)],
    },
    Section {
        title: "Registrations made, and MiB pinned at the peak, under the default limits",
        columns: &[
            UCX,
            Column("verbs' defaults", Who::C, "rights=any,max_entries=262144", 1),
            Column("nothing declared", Who::C, "", 1),
        ],
        ratios: &[],
        rows: &[
            row("kept: 3,500 MiB, sent and received 100 times", "kept-both-ways", 0),
            row(PINNED, "kept-both-ways", 0).figure(1),
            row("kept: a vector that grows to 64 MiB", "kept-growing", 0),
            row(PINNED, "kept-growing", 0).figure(1),
            row("kept: 400,000 requests for 40,000 blocks", "kept-blocks", 0),
            row(PINNED, "kept-blocks", 0).figure(1),
            row("kept: the same in a held pool of 10,000 MiB", "kept-pool", 0),
            row(PINNED, "kept-pool", 0).figure(1),
            row("kept: 8 threads ask for 256 MiB at once", "kept-threads", 0),
            row(PINNED, "kept-threads", 0).figure(1),
            row("kept: 512 held slices, then the whole array", "kept-slices", 0),
            row(PINNED, "kept-slices", 0).figure(1),
        ],
    },
    Section {
        title: "Default monitors, in nanoseconds",
        columns: &[BARE, UCX, C, Column("Rust", Who::Rust, "", 1)],
        ratios: &[("UCX / C", 1, 2), ("UCX / Rust", 1, 3)],
        rows: &[
            row("hit, 1 entry", "hit", 1),
            HIT,
            row("hit, 100,000 entries", "hit", 100_000),
            row("hit, 1,000,000 entries", "hit", 1_000_000),
            row("hit, 1,000 entries that are not aligned", "hit-shifted", 1000),
            row("hit, 100,000 entries that are not aligned", "hit-shifted", 100_000),
            row("hit, 1,000 buffers that share pages", "hit-sharing", 1000),
            row("hit, two threads on one entry", "hit-shared", 1),
            row("hit, two threads, 500 entries each", "hit-apart", 500),
            row("hit beside misses and unmaps, median", "hit-beside-churn", 1000)
                .base(Base::Subtracted(0)),
            row("hit beside misses and unmaps, 99.9th percentile", "hit-beside-churn", 1000)
                .figure(1)
                .base(Base::Subtracted(0)),
            row("madvise of uncached memory", "discard-far", 1000).base(Base::Subtracted(0)),
            MISS,
            row("map, write, miss, unmap", "map-miss-unmap", 1).base(Base::Included),
            row("evicting at the limit", "evict", 16384),
            row("evicting beside 1,000 parked threads", "evict-beside", 1000),
            row("loading and opening", "start", 0),
        ],
    },
    Section {
        title: "With userfaultfd, through C, in nanoseconds",
        columns: &[
            BARE,
            UCX,
            Column("memhooks+uffd", Who::C, BOTH, 1),
            Column("strict", Who::C, "strict=on", 1),
            Column("uffd", Who::C, "monitors=uffd", 1),
        ],
        ratios: &[("UCX / memhooks+uffd", 1, 2), ("UCX / strict", 1, 3)],
        rows: &[
            HIT,
            MISS,
            row("madvise next to cached memory", "discard-near", 1000).base(Base::Included),
        ],
    },
    Section {
        title: "What never being stale costs, through C, in nanoseconds",
        columns: &[
            Column("monitors=memhooks", Who::C, "monitors=memhooks", 1),
            Column("default", Who::C, "", 1),
        ],
        ratios: &[("default / memhooks", 1, 0)],
        rows: &[
            HIT,
            row("map, miss, unmap", "map-miss-unmap", 0),
            row("hit on a mapped file", "hit-file", 0),
        ],
    },
    Section {
        title: "Starting beside much code, through C, in nanoseconds",
        columns: &[Column("no more code", Who::C, "", 0), Column("500 MiB", Who::C, "", 500)],
        ratios: &[],
        rows: &[
            row("beside code: loading and opening", "start-beside-code", 1),
            row("beside code: from then until the first hit", "start-beside-code", 1).figure(1),
            row("beside code: the longest request meanwhile", "start-beside-code", 1).figure(2),
        ],
    },
    Section {
        title: "A program that does nothing but malloc and free, in nanoseconds a pair",
        columns: &[
            BARE,
            Column("default", Who::C, "", 1),
            Column("memhooks+uffd", Who::C, BOTH, 1),
            Column("background=off", Who::C, "background=off", 1),
        ],
        ratios: &[("default / bare", 1, 0), ("memhooks+uffd / bare", 2, 0), ("off / bare", 3, 0)],
        rows: &[
            row("malloc, glibc", "malloc", 0).base(Base::Included),
            Row { jemalloc: true, ..row("malloc, jemalloc", "malloc", 0).base(Base::Included) },
        ],
    },
    Section {
        title: "Real pins: an io_uring write to a file in memory, in nanoseconds",
        columns: &[
            Column("registered in advance", Who::Bare, "", 1),
            Column("cached", Who::Rust, "", 1),
            Column("uncached", Who::Rust, "monitors=none", 1),
        ],
        ratios: &[("cached / in advance", 1, 0), ("uncached / cached", 2, 1)],
        rows: &[
            row("transfer of 4 KiB", "transfer", 4 << 10).base(Base::Included),
            row("transfer of 64 KiB", "transfer", 64 << 10).base(Base::Included),
            row("transfer of 1 MiB", "transfer", 1 << 20).base(Base::Included),
        ],
    },
    Section {
        title: "Growth, through Rust, in nanoseconds",
        columns: &[Column("100,000", Who::Rust, "", 1), Column("1,000,000", Who::Rust, "", 10)],
        ratios: &[("growth", 1, 0)],
        rows: &[
            row("entries: miss", "entries", 100_000),
            row("entries: hit", "entries", 100_000).figure(1),
            row("entries: discard, then miss", "entries", 100_000).figure(2),
            row("entries: bytes for each", "entries", 100_000).figure(3),
            row("held handles: acquire", "handles", 100_000),
            row("held handles: release", "handles", 100_000).figure(1),
            row("no cache: a random look into a plain array", "array", 100_000),
        ],
    },
    Section {
        title: "The GPU features compiled in, through Rust, in nanoseconds",
        columns: &[Column("without", Who::Rust, "", 1), Column("with", Who::RustWithGpu, "", 1)],
        ratios: &[("with / without", 1, 0)],
        rows: &[row("host hit with GPU features", "hit", 1000)],
    },
    Section {
        title: "Calls to the driver in a hit on mapped GPU memory, counted by the stand-in CUDA",
        columns: &[
            Column("1 mapping", Who::RustWithCuda, "", 1),
            Column("100 mappings", Who::RustWithCuda, "", 100),
        ],
        ratios: &[],
        rows: &[
            row("driver calls: the whole buffer", "driver-calls", 1),
            row("driver calls: 4 KiB of it", "driver-calls", 1).figure(1),
        ],
    },
];
