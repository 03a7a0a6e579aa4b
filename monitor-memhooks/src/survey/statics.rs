//! A static program, in which libc's code and the program's own are one segment.

use super::search::{Object, unreadable};
use super::with_image;
use crate::arch;
use crate::arch::findings::{Code, Findings};
use crate::patch::text::Text;
use crate::sys::maps::segments;
use monitor_core::Refusal;
use mrcache_process::Mapping;

/// The search for libc's sites takes all that it reads to be libc's code. Here some is not, so this
/// keeps only the sites that a survey would not take for data.
pub(crate) fn drop_doubtful_sites(
    text: &mut Text,
    mappings: &[Mapping<'_>],
) -> Result<(), Refusal> {
    let segment = segments(mappings).find(|segment| segment.range == text.range());
    let segment = segment.ok_or(Refusal::new("libc's code cannot be read"))?;
    Ok(with_image(&segment, |image| {
        let (object, start) = (Object::of(image)?, segment.offset as usize);
        let (section, mut outcome) = (object.section(start..start + segment.range.len()), Ok(()));
        text.narrow(|site| {
            let mut findings = Findings::default();
            outcome = outcome.and(arch::survey(&section, site.at..site.end, &mut findings));
            // Only on x86-64 does a survey tell code from data inside a function.
            section.function_at(site.at).is_some()
                && (cfg!(not(target_arch = "x86_64")) || !findings.sites().is_empty())
        });
        outcome?;
        image.check().map_err(|error| unreadable(&segment, &error))
    })?)
}
