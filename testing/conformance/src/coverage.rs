//! The coverage table of the docs. It states the rules that the matrix holds every cell to, as
//! they are on the latest kernel, so it is the same on every machine.

use crate::route::Route;
use crate::way::Way;
use crate::{MONITOR_SETS, Outcome, ways};
use std::fmt::Write;

/// The table, in Markdown.
pub fn coverage_table() -> String {
    let sets = || MONITOR_SETS.iter().filter(|set| set.watches());
    let names: String = sets().map(|set| format!(" `{}` |", set.name)).collect();
    let cells = |way: &Way, route: Route| -> String {
        let words = sets().map(|set| match way.expected(route, set, (u32::MAX, 0)) {
            Outcome::Stale => " **gap** |".into(),
            outcome => format!(" {outcome} |"),
        });
        words.collect()
    };
    let mut text = String::new();
    for (heading, ways) in ways::GROUPS {
        let rule = "---|".repeat(3 + sets().count());
        _ = write!(
            text,
            "\n### {heading}\n\n| scenario | what happens | route |{names}\n|{rule}\n"
        );
        for way in *ways {
            let mut title = format!("`{}` | {}", way.name, way.what);
            if let (major @ 1.., minor) = way.since {
                _ = write!(title, " (Linux {major}.{minor})");
            }
            for alike in way.routes.chunk_by(|&a, &b| cells(way, a) == cells(way, b)) {
                let routes = alike.iter().map(|route| route.name()).collect::<Vec<_>>().join(", ");
                _ = writeln!(text, "| {title} | {routes} |{}", cells(way, alike[0]));
                title = "|".into();
            }
        }
    }
    text
}
