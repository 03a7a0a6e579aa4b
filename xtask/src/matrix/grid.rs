//! The matrix's results, as one grid.

use crate::missing::is_missing;
use anyhow::{Result, bail, ensure};
use std::collections::BTreeMap;
use std::fmt;

const LEGEND: &str = "\
+ fresh   u uncached   g known gap   s stale, as the control must be
~ known gap in a race, which did not show this time
r the monitor refuses to start, as it must   - needs a later kernel   ? skipped   ! surprise";

#[derive(Default)]
pub struct Grid {
    skips_are_surprises: bool,
    scenarios: Vec<String>,
    /// A machine, a registrar and an allocator. Each has a symbol for each monitor set.
    columns: Vec<String>,
    sets: Vec<String>,
    symbols: BTreeMap<[usize; 3], char>,
    /// How many cells did not run, by column and reason.
    absent: BTreeMap<String, usize>,
    checks: Vec<String>,
    surprises: Vec<String>,
}

impl Grid {
    pub fn new(skips_are_surprises: bool) -> Self {
        Self { skips_are_surprises, ..Self::default() }
    }

    /// Takes the output of `conformance run`.
    pub fn add_cells(&mut self, machine: &str, output: &str) -> Result<()> {
        let mut lines: Vec<_> = output.lines().collect();
        ensure!(!lines.is_empty(), "no cell passes the filters");
        // The cells finish in any order, and start with their number.
        lines.sort_by_key(|line| line.split('\t').next().and_then(|at| at.parse::<usize>().ok()));
        for line in lines {
            let fields: Vec<_> = line.split('\t').collect();
            let [_, scenario, registrar, allocator, set, expected, found, detail] = fields[..]
            else {
                bail!("cannot read the result {line:?}");
            };
            let column = format!("{machine} {registrar} {allocator}");
            let symbol = match found {
                "skipped" if !self.skips_are_surprises => '?',
                "eluded" if expected == "stale" => '~',
                _ if found != expected => '!',
                "fresh" => '+',
                "uncached" => 'u',
                "refused" => 'r',
                "stale" if set == "manual" => 's',
                "stale" => 'g',
                _ => '-',
            };
            if symbol == '!' {
                let what = match (expected, found) {
                    ("stale", "fresh" | "uncached") => format!("a known gap has closed: {found}"),
                    _ => format!("{found}, not {expected}"),
                };
                self.surprises.push(format!("{scenario}, {column}, {set}: {what} {detail}"));
            } else if !detail.is_empty() {
                *self.absent.entry(format!("{machine} {registrar}: {detail}")).or_default() += 1;
            }
            let place = [
                position(&mut self.scenarios, scenario),
                position(&mut self.columns, &column),
                position(&mut self.sets, set),
            ];
            self.symbols.insert(place, symbol);
        }
        Ok(())
    }

    /// Adds a result that is not a scenario's.
    pub fn add_check(&mut self, title: &str, result: Result<()>) {
        self.checks.push(match result {
            Ok(()) => format!("+ {title}"),
            Err(error) if is_missing(&error) && !self.skips_are_surprises => {
                format!("? {title}: skipped, {error:#}")
            }
            Err(error) => {
                self.surprises.push(format!("{title}: {error:#}"));
                format!("! {title}")
            }
        });
    }

    pub fn surprises(&self) -> usize {
        self.surprises.len()
    }

    fn write_cells(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let margin = self.scenarios.iter().map(String::len).max().unwrap_or_default();
        let mut row = |title: &str, cell: &dyn Fn(usize) -> String| {
            let cells: String =
                (0..self.columns.len()).map(|at| format!(" {:<12}", cell(at))).collect();
            writeln!(f, "{title:<margin$} {}", cells.trim_end())
        };
        for word in 0..3 {
            row("", &|at| self.columns[at].split(' ').nth(word).unwrap_or_default().into())?;
        }
        for (at, scenario) in self.scenarios.iter().enumerate() {
            let symbol = |column, set| *self.symbols.get(&[at, column, set]).unwrap_or(&' ');
            row(scenario, &|column| (0..self.sets.len()).map(|set| symbol(column, set)).collect())?;
        }
        writeln!(f, "\nIn each column, from the left: {}\n{LEGEND}\n", self.sets.join(", "))?;
        let count = |symbol| self.symbols.values().filter(|&&found| found == symbol).count();
        let counts: Vec<_> =
            "+ug~sr-?!".chars().map(|each| format!("{} {each}", count(each))).collect();
        writeln!(f, "{} cells: {}", self.symbols.len(), counts.join(", "))?;
        self.absent.iter().try_for_each(|(why, count)| writeln!(f, "{count} not run on {why}"))
    }
}

fn position(list: &mut Vec<String>, name: &str) -> usize {
    list.iter().position(|known| known == name).unwrap_or_else(|| {
        list.push(name.into());
        list.len() - 1
    })
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.symbols.is_empty() {
            self.write_cells(f)?;
        }
        self.checks.iter().try_for_each(|check| writeln!(f, "{check}"))?;
        self.surprises.iter().try_for_each(|surprise| writeln!(f, "SURPRISE {surprise}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(in_ci: bool, expected: &str, found: &str) -> Grid {
        let mut grid = Grid::new(in_ci);
        let line = format!("0\tmunmap\turing\tglibc\tuffd\t{expected}\t{found}\twhy\n");
        grid.add_cells("host", &line).unwrap();
        grid
    }

    #[test]
    fn any_difference_is_a_surprise_and_so_is_a_gap_that_has_closed() {
        for outcome in ["fresh", "uncached", "stale", "inapplicable"] {
            assert_eq!(grid(true, outcome, outcome).surprises(), 0);
            assert_eq!(grid(false, outcome, "failed").surprises(), 1);
        }
        assert_eq!(grid(false, "fresh", "stale").surprises(), 1);
        assert_eq!(grid(false, "fresh", "uncached").surprises(), 1);
        assert!(grid(false, "stale", "fresh").to_string().contains("a known gap has closed"));
    }

    #[test]
    fn a_skip_shows_its_reason_and_is_a_surprise_only_in_ci() {
        let outside = grid(false, "fresh", "skipped");
        assert_eq!(outside.surprises(), 0);
        assert!(outside.to_string().contains("1 not run on host uring: why"));
        assert_eq!(grid(true, "fresh", "skipped").surprises(), 1);
    }

    #[test]
    fn a_race_may_elude_only_a_gap_that_is_known() {
        assert_eq!(grid(true, "stale", "eluded").surprises(), 0);
        assert_eq!(grid(true, "fresh", "eluded").surprises(), 1);
    }

    #[test]
    fn a_missing_tool_skips_a_check_outside_ci_and_no_other_error_does() {
        use anyhow::{Context, anyhow};
        let check = |in_ci, result| {
            let mut grid = Grid::new(in_ci);
            grid.add_check("it", result);
            (grid.surprises(), grid.to_string())
        };
        let lacking = || Err(anyhow!("why")).context(crate::missing::Missing("no tool".into()));
        assert_eq!(check(false, lacking()), (0, "? it: skipped, no tool: why\n".into()));
        assert_eq!(check(true, lacking()).0, 1);
        assert_eq!(check(false, Err(anyhow!("no tool"))).0, 1);
    }

    #[test]
    fn no_cells_is_an_error() {
        assert!(Grid::new(false).add_cells("host", "").is_err());
    }
}
