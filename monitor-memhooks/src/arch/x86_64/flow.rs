//! The paths through a stretch of x86-64 code, and the numbers that they bring to a system call.

use super::instruction::{Flow, Instruction, decode_part, whole};
use super::tables::{self, Jump};
use crate::arch::findings::{Code, Numbers};
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;
use yaxpeax_x86::long_mode::{Opcode, Operand, RegSpec};

/// How control gets to an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrival {
    /// Nothing leads to it: it is padding between blocks.
    Never,
    /// A caller enters here.
    Entry,
    /// Branches and the flow of instructions lead here from an entry.
    Direct,
    /// No known path leads here. It is the target of a computed `goto`, a landing pad, or data.
    SideEntry,
    /// Known paths lead here only from a side entry.
    BehindSideEntry,
}

pub(super) struct Paths {
    /// They are in rising order of their offsets.
    instructions: Vec<Instruction>,
    arrivals: Vec<Arrival>,
    /// For each branch, direct or through a table, the position of its target and then its own, sorted.
    branches: Vec<(usize, usize)>,
    /// The offsets outside the parts to which branches lead.
    exits: Vec<usize>,
    unknown_jumps: Vec<usize>,
    has_landing_pads: bool,
    is_orderly: bool,
}

impl Paths {
    /// Decodes the `parts`, which are in rising order. Each is entered at its start, unless another
    /// part branches there.
    pub(super) fn new(
        code: &dyn Code,
        parts: &[Range<usize>],
        has_landing_pads: bool,
    ) -> Result<Self, NoMemory> {
        let instructions =
            heap::collect(parts.iter().flat_map(|part| decode_part(code, part.clone())))?;
        let mut paths = Self {
            arrivals: heap::filled(Arrival::Never, instructions.len())?,
            is_orderly: !instructions.iter().any(Instruction::is_nonsense),
            instructions,
            branches: Vec::new(),
            exits: Vec::new(),
            unknown_jumps: Vec::new(),
            has_landing_pads,
        };
        let may_be_goto = |it: &Instruction| tables::may_be_goto(it, parts);
        let has_goto = paths.instructions.iter().any(may_be_goto)
            && tables::names_label(code, parts, &paths.instructions);
        let may_know_labels = tables::may_know_labels(&paths.instructions);
        let mut known_jumps = Vec::new();
        for from in 0..paths.instructions.len() {
            let (instruction, before) = (paths.at(from), &paths.instructions[..from]);
            let is_goto = has_goto && may_be_goto(instruction);
            if let Some(target) = instruction.branch_target() {
                paths.add_branch(from, target, parts)?;
            } else if !is_goto && instruction.is_indirect_jump() && !instruction.is_relative() {
                // A jump through a pointer at a fixed place ends a function that calls another.
                match tables::kind_of(instruction, before, may_know_labels) {
                    Jump::Unknown => heap::push(&mut paths.unknown_jumps, from)?,
                    kind => heap::push(&mut known_jumps, (from, kind))?,
                }
            }
            heap::extend(&mut paths.unknown_jumps, is_goto.then_some(from))?;
        }
        let table_jumps = known_jumps.iter().filter(|it| it.1 == Jump::ThroughTable).map(|it| it.0);
        if table_jumps.clone().next().is_some() {
            let targets = tables::targets(code, parts, &paths.instructions)?;
            for from in table_jumps {
                heap::extend(&mut paths.unknown_jumps, targets.is_empty().then_some(from))?;
                targets.iter().try_for_each(|&target| paths.add_branch(from, target, parts))?;
            }
        }
        let mut forward = heap::collect(paths.branches.iter().map(|&(to, from)| (from, to)))?;
        forward.sort_unstable();
        paths.branches.sort_unstable();
        for part in parts {
            let Some(first) = paths.position(part.start) else { continue };
            if paths.branches_to(first).all(|from| part.contains(&paths.at(from).offset)) {
                paths.spread(&forward, first, Arrival::Entry, Arrival::Direct)?;
            }
        }
        for position in 0..paths.instructions.len() {
            if paths.arrivals[position] == Arrival::Never && !paths.at(position).is_padding() {
                paths.spread(&forward, position, Arrival::SideEntry, Arrival::BehindSideEntry)?;
            }
        }
        // Something leads to such code, so the jumps may not be what they seem.
        if !has_landing_pads && paths.arrivals.contains(&Arrival::SideEntry) {
            heap::extend(&mut paths.unknown_jumps, known_jumps.iter().map(|it| it.0))?;
        }
        Ok(paths)
    }

    fn add_branch(
        &mut self,
        from: usize,
        target: usize,
        parts: &[Range<usize>],
    ) -> Result<(), NoMemory> {
        match self.position(target) {
            Some(to) => heap::push(&mut self.branches, (to, from))?,
            None if parts.iter().any(|part| part.contains(&target)) => self.is_orderly = false,
            None => heap::push(&mut self.exits, target)?,
        }
        Ok(())
    }

    /// Marks `first`, and all that it leads to and that has no mark yet. `forward` has each branch's
    /// position and then its target's, sorted.
    fn spread(
        &mut self,
        forward: &[(usize, usize)],
        first: usize,
        mark: Arrival,
        rest: Arrival,
    ) -> Result<(), NoMemory> {
        self.arrivals[first] = mark;
        let mut open = heap::collect([first])?;
        while let Some(from) = open.pop() {
            for to in paired_with(forward, from).chain(self.runs_on(from).then_some(from + 1)) {
                if self.arrivals[to] == Arrival::Never {
                    self.arrivals[to] = rest;
                    heap::push(&mut open, to)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn at(&self, position: usize) -> &Instruction {
        &self.instructions[position]
    }

    /// The position of the instruction that starts at `offset`.
    pub(super) fn position(&self, offset: usize) -> Option<usize> {
        self.instructions.binary_search_by_key(&offset, |it| it.offset).ok()
    }

    pub(super) fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    pub(super) fn exits(&self) -> &[usize] {
        &self.exits
    }

    /// Whether it all looks like a compiler's work: no instruction is nonsense, and no branch leads
    /// into the middle of one.
    pub(super) fn is_orderly(&self) -> bool {
        self.is_orderly
    }

    /// Whether a caller or an exception leads to the instruction. If not, it may be data.
    pub(super) fn can_be_reached(&self, position: usize) -> bool {
        matches!(self.arrivals[position], Arrival::Entry | Arrival::Direct) || self.has_landing_pads
    }

    /// Whether it has a jump that may lead to any instruction, as a computed `goto` does.
    pub(super) fn has_unknown_jump(&self) -> bool {
        !self.unknown_jumps.is_empty()
    }

    /// Takes such jumps to be those of other functions, which lie among the same bytes.
    pub(super) fn ignore_unknown_jumps(&mut self) {
        self.unknown_jumps.clear();
    }

    /// Whether the only way to the instruction is from the one before it.
    pub(super) fn only_follows(&self, position: usize) -> bool {
        matches!(self.arrivals[position], Arrival::Direct | Arrival::BehindSideEntry)
            && self.branches_to(position).next().is_none()
    }

    /// The constant that the instruction puts in `rax`.
    pub(super) fn loaded_number(&self, position: usize) -> Option<usize> {
        match source(self.at(position), RegSpec::rax()) {
            Source::Constant(number) => Some(number),
            _ => None,
        }
    }

    fn runs_on(&self, from: usize) -> bool {
        let (this, next) = (self.at(from), self.instructions.get(from + 1));
        !this.ends_block() && next.is_some_and(|next| next.offset == this.offset + this.len)
    }

    fn branches_to(&self, to: usize) -> impl Iterator<Item = usize> {
        paired_with(&self.branches, to)
    }

    /// What `rax` can hold at the system call at `position`. This follows the value backwards along
    /// every path, through copies between registers, to the constants that it comes from.
    pub(super) fn numbers(&self, position: usize) -> Result<Numbers, NoMemory> {
        // Such a jump may lead to a part that has been set aside, and that to any instruction here.
        let loads_constant = |from| self.runs_on(from) && self.loaded_number(from).is_some();
        if self.has_unknown_jump() && !position.checked_sub(1).is_some_and(loads_constant) {
            return Ok(Numbers::UNKNOWN);
        }
        // Each instruction has a bit for each register that has been followed to its start.
        let mut seen = heap::filled(0_u16, self.instructions.len())?;
        let mut open = heap::collect([(position, RegSpec::rax())])?;
        let mut numbers = Numbers::default();
        while let Some((to, holder)) = open.pop() {
            let bit = 1 << holder.num();
            if seen[to] & bit != 0 {
                continue;
            }
            seen[to] |= bit;
            match self.arrivals[to] {
                Arrival::Never => continue,
                Arrival::Direct | Arrival::BehindSideEntry => {}
                Arrival::SideEntry if !self.has_landing_pads && self.has_unknown_jump() => {}
                Arrival::Entry | Arrival::SideEntry => return Ok(Numbers::UNKNOWN),
            }
            // An indirect jump brings no number in the register that holds an address for it.
            let jumps = self.branches_to(to).chain(self.unknown_jumps.iter().copied());
            let jumps = jumps.filter(|&it| !self.at(it).jumps_through(holder));
            let before = to.checked_sub(1).filter(|&from| self.runs_on(from));
            for from in jumps.chain(before) {
                match source(self.at(from), holder) {
                    Source::Constant(number) => numbers = numbers.with(number),
                    Source::Register(other) => heap::push(&mut open, (from, other))?,
                    Source::Either(other) => {
                        heap::extend(&mut open, [(from, other), (from, holder)])?;
                    }
                    Source::Unknown => return Ok(Numbers::UNKNOWN),
                }
            }
        }
        Ok(numbers)
    }
}

/// The second halves of the sorted `pairs` that start with `first`.
fn paired_with(pairs: &[(usize, usize)], first: usize) -> impl Iterator<Item = usize> {
    let pairs = &pairs[pairs.partition_point(|pair| pair.0 < first)..];
    pairs.iter().take_while(move |pair| pair.0 == first).map(|pair| pair.1)
}

/// Where a register's value after an instruction comes from.
enum Source {
    Constant(usize),
    Register(RegSpec),
    /// It is that register's, or the one that it had before.
    Either(RegSpec),
    Unknown,
}

fn source(instruction: &Instruction, holder: RegSpec) -> Source {
    if instruction.flow() == Flow::Away && !instruction.ends_block() {
        // Calls return their results in these. A compiler reads another register afterwards only
        // if it knows that the call keeps it.
        let is_result = holder == RegSpec::rax()
            || holder == RegSpec::rdx() && instruction.opcode() != Opcode::SYSCALL;
        return if is_result { Source::Unknown } else { Source::Register(holder) };
    }
    if !instruction.may_change(holder) {
        return Source::Register(holder);
    }
    let (to, from) = (instruction.operand(0), instruction.operand(1));
    let other = if let Operand::Register { reg } = from { whole(reg) } else { None };
    match (instruction.opcode(), other, instruction.constant(1)) {
        _ if to.width() < Some(4) => Source::Unknown,
        (Opcode::MOV, Some(other), _) => Source::Register(other),
        (Opcode::MOV, _, Some(number)) => Source::Constant(number as usize),
        (Opcode::XOR, ..) if to == from => Source::Constant(0),
        (opcode, Some(other), _) if opcode.is_cmovcc() => Source::Either(other),
        _ => Source::Unknown,
    }
}
