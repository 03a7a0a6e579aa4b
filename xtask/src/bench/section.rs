//! The shape of a table in the report.

use super::job::{Job, Who};

/// What a row's figures mean.
#[derive(Clone, Copy, PartialEq)]
pub enum Base {
    /// There is no bare figure.
    None,
    /// The bare figure is shown, and is part of the others.
    Included,
    /// Ratios compare what each cache adds to this figure of the bare run.
    Subtracted(usize),
}

pub struct Row {
    pub label: &'static str,
    pub workload: &'static str,
    pub size: usize,
    /// Which of the worker's figures this is.
    pub figure: usize,
    pub base: Base,
    pub jemalloc: bool,
}

pub const fn row(label: &'static str, workload: &'static str, size: usize) -> Row {
    Row { label, workload, size, figure: 0, base: Base::None, jemalloc: false }
}

impl Row {
    pub const fn figure(self, figure: usize) -> Self {
        Self { figure, ..self }
    }

    pub const fn base(self, base: Base) -> Self {
        Self { base, ..self }
    }
}

/// A heading, who runs, with which options, and by what the row's size is multiplied.
pub struct Column(pub &'static str, pub Who, pub &'static str, pub usize);

pub struct Section {
    pub title: &'static str,
    pub columns: &'static [Column],
    /// A heading, and the columns to divide.
    pub ratios: &'static [(&'static str, usize, usize)],
    pub rows: &'static [Row],
}

impl Section {
    /// One job for each column.
    pub fn jobs(&self, row: &Row) -> impl Iterator<Item = Option<Job>> {
        self.columns.iter().map(|&Column(_, who, options, factor)| {
            let job = Job {
                who,
                options,
                workload: row.workload,
                size: row.size * factor,
                jemalloc: row.jemalloc,
            };
            (who != Who::Bare || row.base != Base::None).then_some(job)
        })
    }
}
