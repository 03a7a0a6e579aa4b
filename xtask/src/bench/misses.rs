//! The rows for misses, which lead the page.

use super::job::Who;
use super::section::{Base, Column, Row, Section, row};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

const BARE: Column = Column("no cache", Who::Bare, "", 1);
const UCX: Column = Column("UCX", Who::Ucx, "", 1);
const C: Column = Column("C", Who::C, "", 1);
const RUST: Column = Column("Rust", Who::Rust, "", 1);
const C_ALLOCATOR: Column = Column("allocator, C", Who::C, "allocator", 1);
const RUST_ALLOCATOR: Column = Column("allocator, Rust", Who::Rust, "allocator", 1);

const fn pinned(label: &'static str, workload: &'static str, size: usize) -> Row {
    row(label, workload, size).base(Base::Included)
}

pub const FIRST: Section = Section {
    title: "A buffer's first registration, in microseconds",
    columns: &[BARE, UCX, C, RUST],
    ratios: &[("UCX / C", 1, 2), ("UCX / Rust", 1, 3), ("no cache / C", 0, 2)],
    rows: &[
        pinned("first: untouched, 1 MiB", "first-untouched", MIB),
        pinned("first: untouched, 64 MiB", "first-untouched", 64 * MIB),
        pinned("first: untouched, 4 GiB", "first-untouched", 4 * GIB),
        pinned("first: userfaultfd denied, 64 MiB", "first-contained", 64 * MIB),
        pinned("first: huge pages refused, 64 MiB", "first-refused", 64 * MIB),
        pinned("first: written, 1 MiB", "first-written", MIB),
        pinned("first: the same beside io_uring", "first-ringed", MIB),
        pinned("first: written, 64 MiB", "first-written", 64 * MIB),
        pinned("first: written, 4 GiB", "first-written", 4 * GIB),
    ],
};

pub const NEW_BUFFERS: Section = Section {
    title: "Allocating, filling, registering and freeing a buffer, in microseconds",
    columns: &[BARE, UCX, C, C_ALLOCATOR, RUST_ALLOCATOR],
    ratios: &[("UCX / allocator, C", 1, 3), ("UCX / allocator, Rust", 1, 4)],
    rows: &[
        pinned("new buffer: 1 MiB", "new-filled", MIB),
        pinned("new buffer: 64 MiB", "new-filled", 64 * MIB),
        pinned("new buffer: 4 GiB", "new-filled", 4 * GIB),
    ],
};

pub const SECTIONS: &[Section] = &[
    FIRST,
    Section {
        title: "The same for untouched shared memory, in microseconds",
        columns: &[BARE, UCX, C, Column("huge_pages=shared", Who::C, "huge_pages=shared", 1)],
        ratios: &[("UCX / C", 1, 2), ("UCX / huge_pages=shared", 1, 3)],
        rows: &[
            pinned("first: shared, 64 MiB", "first-shared", 64 * MIB),
            pinned("first: shared, 4 GiB", "first-shared", 4 * GIB),
        ],
    },
    Section {
        title: "How long untouched memory holds up a caller who must not block, in microseconds",
        columns: &[
            UCX,
            Column("in the background, C", Who::C, "background", 1),
            Column("in the background, Rust", Who::Rust, "background", 1),
        ],
        ratios: &[],
        rows: &[
            row("first: asking for 1 MiB", "asking", MIB),
            row("first: asking for 64 MiB", "asking", 64 * MIB),
            row("first: asking for 4 GiB", "asking", 4 * GIB),
        ],
    },
    NEW_BUFFERS,
    Section {
        title: "The same for a small buffer, of which one byte is written, in nanoseconds",
        columns: &[UCX, C, C_ALLOCATOR, RUST, RUST_ALLOCATOR],
        ratios: &[("allocator / C", 2, 1), ("allocator / Rust", 4, 3)],
        rows: &[
            row("new buffer: 100 bytes", "new-small", 100),
            row("new buffer: 4 KiB", "new-small", 4 << 10),
            row("new buffer: 100 KiB", "new-small", 100 << 10),
        ],
    },
    Section {
        title: "`verbs-reg` on a stand-in whose calls sleep for 20 ms, in microseconds",
        columns: &[Column("1 NIC", Who::Rust, "", 1), Column("8 NICs", Who::Rust, "", 8)],
        ratios: &[("8 / 1", 1, 0)],
        rows: &[
            row("NICs: registering 64 MiB", "nics", 1),
            row("NICs: deregistering it", "nics", 1).figure(1),
        ],
    },
];
