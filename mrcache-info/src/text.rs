//! The report for people.

use crate::report::{Finding, Report};

pub fn render(report: &Report) -> String {
    let settings = report.config.settings().map(|setting| {
        [setting.key().to_owned(), setting.value().to_string(), format!("({})", setting.source())]
    });
    [
        format!("mrcache {}\n", env!("CARGO_PKG_VERSION")),
        table("Monitors", report.monitors.iter().map(row)),
        table("Registrars", report.registrars.iter().map(row)),
        format!("Other patchers in this process\n  {}\n", patchers(report)),
        table("Settings", settings),
        format!("Lock limit: {}\n", lock_limit(report.lock_limit)),
        format!("With these settings {}\n", verdict(report)),
    ]
    .join("\n")
}

fn row(finding: &Finding) -> [String; 3] {
    let device = finding.device.as_ref().map(|device| format!(" on {device}"));
    [
        format!("{}{}", finding.name, device.unwrap_or_default()),
        if finding.works { "works" } else { "no" }.to_owned(),
        finding.detail.clone().unwrap_or_default(),
    ]
}

fn table(title: &str, rows: impl Iterator<Item = [String; 3]>) -> String {
    let rows: Vec<_> = rows.collect();
    let [first, second] =
        [0, 1].map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let lines = rows.iter().map(|[name, value, remark]| {
        format!("  {name:first$}  {value:second$}  {remark}").trim_end().to_owned() + "\n"
    });
    format!("{title}\n{}", lines.collect::<String>())
}

fn patchers(report: &Report) -> String {
    match &report.patchers {
        Err(why) => format!("unknown: {why}"),
        Ok(found) if found.is_empty() => "none".to_owned(),
        Ok(found) => found.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n  "),
    }
}

fn lock_limit(limit: Option<usize>) -> String {
    match limit {
        None => "none that binds this process".to_owned(),
        Some(bytes) => format!(
            "{} KiB; raise it with `ulimit -l`, `memlock` in /etc/security/limits.conf, \
             or the container's or scheduler's setting",
            bytes / 1024
        ),
    }
}

fn verdict(report: &Report) -> String {
    match &report.cache {
        Err(why) => format!("no cache opens: {why}"),
        Ok(opened) => match &opened.uncached {
            Some(why) => format!("host memory is served uncached: {why}"),
            None => {
                let note = opened.blind_spot.zip(opened.monitors.first());
                let note =
                    note.map(|(why, first)| format!("\n  {first} alone misses calls: {why}"));
                let monitors = opened.monitors.join("+");
                format!("host memory is cached, under {monitors}{}", note.unwrap_or_default())
            }
        },
    }
}
