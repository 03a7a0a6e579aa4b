//! `--summary`: the JSON reports of a job's processes, added up in a few lines.

use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt::Write;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

const REPORT_VERSION: u64 = 1;
const COUNTS: [&str; 5] = ["hits", "misses", "evictions", "invalidations", "verbs_registrations"];

#[derive(Default)]
struct Job {
    processes: usize,
    hosts: BTreeSet<String>,
    programs: BTreeSet<String>,
    /// How many processes have each line, and the registrations that they counted for it.
    peers: BTreeMap<String, (usize, Option<u64>)>,
    without_peer: usize,
    lacks_hits: bool,
    counts: [u64; COUNTS.len()],
    uncached: BTreeMap<String, u64>,
    registering_ns: u64,
    /// The longest time that one process spent registering, and which that is.
    slowest: (u64, String),
    advice: BTreeMap<String, usize>,
}

pub fn render(files: &[OsString]) -> Result<String, String> {
    let mut job = Job::default();
    for file in files.iter().map(Path::new) {
        job.read(file).map_err(|why| format!("{}: {why}", file.display()))?;
    }
    if job.processes == 0 {
        return Err("--summary needs the files that MRCACHE_REPORT=NAME.json has written".into());
    }
    Ok(job.text())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn add(sum: &mut u64, value: &Value) {
    *sum = sum.saturating_add(value.as_u64().unwrap_or(0));
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl Job {
    fn read(&mut self, file: &Path) -> Result<(), String> {
        const CURE: &str = "a report is JSON if the name in MRCACHE_REPORT ends in .json";
        let reader = BufReader::new(File::open(file).map_err(|why| why.to_string())?);
        for report in serde_json::Deserializer::from_reader(reader).into_iter::<Value>() {
            let report = report.map_err(|why| match why.is_syntax() {
                true => format!("{why}; {CURE}"),
                false => why.to_string(),
            })?;
            match report["report_version"].as_u64() {
                Some(REPORT_VERSION) => self.add(&report),
                Some(other) => {
                    return Err(format!("a report of version {other} needs a later mrcache-info"));
                }
                None => return Err(format!("this is not a report; {CURE}")),
            }
        }
        Ok(())
    }

    fn add(&mut self, report: &Value) {
        self.processes += 1;
        self.hosts.insert(text(&report["host"]).into());
        self.programs.insert(text(&report["program"]).into());
        let peers = report["peers"].as_array().map_or(&[][..], Vec::as_slice);
        self.without_peer += usize::from(peers.is_empty());
        peers.iter().for_each(|peer| self.add_peer(peer));
        self.counts.iter_mut().zip(COUNTS).for_each(|(sum, name)| add(sum, &report[name]));
        for (reason, count) in report["uncached"].as_object().into_iter().flatten() {
            if reason != "requested" && count != 0 {
                add(self.uncached.entry(reason.clone()).or_default(), count);
            }
        }
        let took = &report["registering_ns"];
        add(&mut self.registering_ns, took);
        if let Some(took) = took.as_u64().filter(|took| *took > self.slowest.0) {
            let (kind, number) = match &report["rank"] {
                Value::Null => ("process", &report["pid"]),
                rank => ("rank", rank),
            };
            self.slowest = (took, format!("{kind} {number} on {}", text(&report["host"])));
        }
        if let Some(advice) = report["advice"].as_str() {
            // What follows is that process's own count.
            let remedy = advice.split("; that could save").next().unwrap_or(advice);
            *self.advice.entry(remedy.into()).or_default() += 1;
        }
    }

    fn add_peer(&mut self, peer: &Value) {
        let [name, state, cache, detail] =
            ["name", "state", "cache", "detail"].map(|field| text(&peer[field]));
        let cache = if cache.is_empty() { String::new() } else { format!(" ({cache})") };
        let detail = if detail.is_empty() { String::new() } else { format!("; {detail}") };
        let (processes, registrations) =
            self.peers.entry(format!("{name}: {state}{cache}{detail}")).or_default();
        *processes += 1;
        if peer["registrations"].is_u64() {
            add(registrations.get_or_insert(0), &peer["registrations"]);
            self.lacks_hits |= peer["hits"].is_null();
        }
    }

    fn text(&self) -> String {
        let mut out = String::new();
        let mut line = |text: String| _ = writeln!(out, "{text}");
        let share = |count| format!("{count} of {}", self.processes);
        let programs: Vec<_> = self.programs.iter().map(String::as_str).collect();
        line(format!(
            "{} of {} on {}",
            counted(self.processes, "process", "processes"),
            programs.join(", "),
            counted(self.hosts.len(), "host", "hosts"),
        ));
        for (peer, (processes, registrations)) in &self.peers {
            let registrations = registrations.map(|count| format!("; registrations: {count}"));
            line(format!("{}: {peer}{}", share(*processes), registrations.unwrap_or_default()));
        }
        if self.without_peer > 0 {
            line(format!("{}: no peer", share(self.without_peer)));
        }
        let [hits, misses, evictions, invalidations, verbs] = self.counts;
        let hits = match (hits, self.lacks_hits) {
            (0, true) => "not counted".into(),
            (_, true) => format!("at least {hits}"),
            (_, false) => hits.to_string(),
        };
        line(format!(
            "hits: {hits}, misses: {misses}, evictions: {evictions}, invalidations: {invalidations}"
        ));
        if !self.uncached.is_empty() {
            let reasons: Vec<_> =
                self.uncached.iter().map(|(why, n)| format!("{why}: {n}")).collect();
            line(format!("uncached: {}", reasons.join(", ")));
        }
        let ms = |nanoseconds: u64| format!("{:.3} ms", nanoseconds as f64 / 1e6);
        let slowest = match &self.slowest {
            (0, _) => String::new(),
            (took, who) => format!(", at most {} in {who}", ms(*took)),
        };
        let verbs =
            if verbs == 0 { String::new() } else { format!("verbs registrations: {verbs}, ") };
        line(format!("{verbs}time registering: {}{slowest}", ms(self.registering_ns)));
        for (advice, processes) in &self.advice {
            line(format!("advice for {}: {advice}", share(*processes)));
        }
        if self.advice.is_empty() {
            line("advice: none".into());
        }
        out
    }
}
