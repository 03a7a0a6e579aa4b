//! Which whole mappings hold a range, and whether their changes can be seen.

use crate::descriptor::Descriptor;
use monitor_core::{AddrRange, Role, Unwatchable};
use mrcache_process::{Mapping, for_each_mapping, query_mapping};
use std::fs::File;
use std::io;
use std::iter::successors;
use std::ops::ControlFlow;

const HOLE: Unwatchable = Unwatchable::new("part of the range is not mapped");
const UNREADABLE: Unwatchable = Unwatchable::new("/proc/self/maps cannot be read");
const SYSTEM_V: Unwatchable =
    Unwatchable::new("userfaultfd does not report the detaching of System V memory");
const NOT_PRIVATE: Unwatchable = Unwatchable::new(
    "`strict` caches no file-backed or shared memory: it can change from the file's side",
);
/// How many mappings are asked about on each side of a watch.
const MOST_PARTS: usize = 64;

/// The process's mappings.
pub(crate) struct Mappings {
    /// The `maps` file, if the kernel answers queries on it.
    queries: Option<Descriptor>,
}

impl Mappings {
    pub(crate) fn open() -> io::Result<Self> {
        let file = Descriptor::new(File::open("/proc/thread-self/maps")?.into())?;
        let answers = query_mapping(file.raw(), 0, &mut []).is_ok();
        Ok(Self { queries: answers.then_some(file) })
    }

    pub(crate) fn close(&self) {
        self.queries.iter().for_each(Descriptor::close);
    }

    /// The extent of the mappings that hold `pages`, which is not empty.
    pub(crate) fn around(&self, pages: AddrRange, role: Role) -> Result<AddrRange, Unwatchable> {
        let queried = self.queries.as_ref().and_then(|maps| query(maps, pages, role).ok());
        queried.unwrap_or_else(|| scan(pages, role))
    }

    /// `extent`, with the mappings on each side that a change of protection could merge with it.
    pub(crate) fn with_neighbours(&self, extent: AddrRange) -> AddrRange {
        let Some(maps) = &self.queries else { return scan_for_neighbours(extent) };
        let part_at = |addr| Part::of(&query_mapping(maps.raw(), addr, &mut []).ok()??);
        let below = |part: &Part| {
            part_at(part.range.start().checked_sub(1)?).filter(|next| next.may_merge_with(part))
        };
        let above =
            |part: &Part| part_at(part.range.end()).filter(|next| part.may_merge_with(next));
        let lowest = part_at(extent.start());
        let highest = lowest.filter(|it| it.range == extent).or_else(|| part_at(extent.end() - 1));
        let below = successors(lowest, below).take(MOST_PARTS);
        let above = successors(highest, above).take(MOST_PARTS);
        below.chain(above).fold(extent, |whole, part| whole.hull(part.range))
    }
}

/// A private anonymous mapping.
#[derive(Clone, Copy)]
struct Part {
    range: AddrRange,
    protection: [bool; 3],
}

impl Part {
    fn of(mapping: &Mapping<'_>) -> Option<Self> {
        let protection = [mapping.readable, mapping.writable, mapping.executable];
        (mapping.inode == 0 && !mapping.shared).then_some(Self { range: mapping.range, protection })
    }

    /// Two that have the same protection would have merged already if they could.
    fn may_merge_with(&self, next: &Self) -> bool {
        self.range.end() == next.range.start() && self.protection != next.protection
    }
}

fn scan_for_neighbours(extent: AddrRange) -> AddrRange {
    let (mut whole, mut row, mut previous) = (extent, AddrRange::default(), None::<Part>);
    let _ = for_each_mapping(|mapping| {
        let part = Part::of(mapping);
        if previous.zip(part).is_some_and(|(previous, part)| previous.may_merge_with(&part)) {
            row = row.hull(mapping.range);
        } else if mapping.range.start() < extent.end() {
            row = mapping.range;
        } else {
            return ControlFlow::Break(());
        }
        if row.overlaps(extent) {
            whole = whole.hull(row);
        }
        previous = part;
        ControlFlow::Continue(())
    });
    whole
}

type Extent = Result<AddrRange, Unwatchable>;

/// A walk up through the mappings of a range.
struct Walk {
    pages: AddrRange,
    role: Role,
    /// The mappings so far. Its end is the next address to account for.
    extent: AddrRange,
}

impl Walk {
    fn new(pages: AddrRange, role: Role) -> Self {
        Self { pages, role, extent: AddrRange::saturating(pages.start(), 0) }
    }

    fn step(&mut self, mapping: &Mapping<'_>) -> ControlFlow<Extent> {
        if mapping.range.end() <= self.extent.end() {
            return ControlFlow::Continue(());
        }
        if mapping.range.start() > self.extent.end() {
            return ControlFlow::Break(Err(HOLE));
        }
        if let Some(objection) = objection(mapping, self.role) {
            return ControlFlow::Break(Err(objection));
        }
        self.extent = self.extent.hull(mapping.range);
        if self.extent.contains(self.pages) {
            return ControlFlow::Break(Ok(self.extent));
        }
        ControlFlow::Continue(())
    }
}

fn objection(mapping: &Mapping<'_>, role: Role) -> Option<Unwatchable> {
    if mapping.shared && mapping.name.starts_with(b"/SYSV") {
        return Some(SYSTEM_V);
    }
    // Anonymous hugetlb memory has a file, but one that nobody can open.
    let is_anonymous = mapping.inode == 0 || mapping.name == b"/anon_hugepage (deleted)";
    let is_lenient = matches!(role, Role::Backup | Role::Sole);
    (!is_lenient && (mapping.shared || !is_anonymous)).then_some(NOT_PRIVATE)
}

fn query(maps: &Descriptor, pages: AddrRange, role: Role) -> io::Result<Extent> {
    let (mut walk, mut name) = (Walk::new(pages, role), [0; 64]);
    while let Some(mapping) = query_mapping(maps.raw(), walk.extent.end(), &mut name)? {
        if let ControlFlow::Break(extent) = walk.step(&mapping) {
            return Ok(extent);
        }
    }
    Ok(Err(HOLE))
}

fn scan(pages: AddrRange, role: Role) -> Extent {
    let (mut walk, mut extent) = (Walk::new(pages, role), Err(HOLE));
    for_each_mapping(|mapping| walk.step(mapping).map_break(|found| extent = found))
        .map_err(|_| UNREADABLE)?;
    extent
}
