//! The rows for each public way to get a hit.

use super::job::Who;
use super::section::{Column, Section, row};

macro_rules! rows {
    ($workload:literal) => {
        &[
            row("call: plain", concat!($workload, "plain"), 1),
            row("call: with a stated kind", concat!($workload, "kind"), 1),
            row("call: with an argument", concat!($workload, "argument"), 1),
            row("call: find", concat!($workload, "find"), 1),
            row("call: one of four tags", concat!($workload, "tags"), 1),
            row("call: one of two remote rights", concat!($workload, "rights"), 1),
            row("call: with an argument, canonical", concat!($workload, "canonical"), 1),
            row("call: the libfabric adapter", concat!($workload, "fabric"), 1),
            row("call: the NCCL adapter", concat!($workload, "collective"), 1),
            row("call: owned", concat!($workload, "owned"), 1),
            row("call: cloned", concat!($workload, "clone"), 1),
            row("call: with a dma-buf", concat!($workload, "dmabuf"), 1),
        ]
    };
}

/// The size is the number of entries. With none, the worker times a plain hit among 1,000.
pub const EACH_CALL: Section = Section {
    title: "Each way to get a hit among 1,000 buffers, in nanoseconds",
    columns: &[
        Column("plain C", Who::C, "", 0),
        Column("C", Who::C, "", 1000),
        Column("plain Rust", Who::Rust, "", 0),
        Column("Rust", Who::Rust, "", 1000),
    ],
    ratios: &[("C / plain", 1, 0), ("Rust / plain", 3, 2)],
    rows: rows!("call-"),
};

/// The size is the number of threads.
pub const ON_ONE_ENTRY: Section = Section {
    title: "The same on one buffer, from one thread and from two, in nanoseconds",
    columns: &[
        Column("C, 1", Who::C, "", 1),
        Column("C, 2", Who::C, "", 2),
        Column("Rust, 1", Who::Rust, "", 1),
        Column("Rust, 2", Who::Rust, "", 2),
    ],
    ratios: &[("C, 2 / 1", 1, 0), ("Rust, 2 / 1", 3, 2)],
    rows: rows!("shared-call-"),
};
