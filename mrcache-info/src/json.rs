//! The report for programs. Fields may be added; none is renamed or removed.

use crate::report::{Finding, Report};
use mrcache_peers::Patcher;
use serde_json::{Value, json};

pub fn render(report: &Report) -> String {
    let settings = report.config.settings().map(|setting| {
        json!({ "key": setting.key(), "value": setting.value().to_string(), "source": setting.source().to_string() })
    });
    let opened = report.cache.as_ref().ok();
    let whole = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "monitors": findings(&report.monitors),
        "registrars": findings(&report.registrars),
        "patchers": report.patchers.as_deref().ok().map(patchers),
        "lock_limit": report.lock_limit,
        "settings": settings.collect::<Value>(),
        "cache": {
            "error": report.cache.as_ref().err(),
            "monitors": opened.map_or(&[][..], |opened| &opened.monitors),
            "blind_spot": opened.and_then(|opened| opened.blind_spot),
            "uncached": opened.and_then(|opened| opened.uncached.as_ref()),
        },
    });
    format!("{whole:#}\n")
}

fn patchers(patchers: &[Patcher]) -> Value {
    let one = |patcher: &Patcher| {
        json!({
            "name": patcher.kind().to_string(),
            "library": patcher.library().map(|path| path.to_string_lossy()),
            "functions": patcher.functions(),
        })
    };
    patchers.iter().map(one).collect()
}

fn findings(findings: &[Finding]) -> Value {
    let one = |Finding { name, device, works, detail }: &Finding| json!({ "name": name, "device": device, "works": works, "detail": detail });
    findings.iter().map(one).collect()
}
