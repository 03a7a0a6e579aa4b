//! A static program, in which libc's code and the program's own are one segment.

use super::image::Image;
use crate::arch;
use crate::patch::text::Text;
use crate::refusal::failed;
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
    let image =
        Image::of(&segment, mappings).map_err(|it| failed("cannot read the program", &it))?;
    let (functions, start) = (image.functions()?, segment.offset as usize);
    let section = start..image.bytes().len().min(start + segment.range.len());
    let code = image.bytes().get(section.clone()).unwrap_or_default();
    let (function_at, mut outcome) = (|at| functions.around(&section, at), Ok(()));
    text.narrow(|site| {
        // Only on x86-64 does a survey tell code from data inside a function.
        function_at(site.at).is_some()
            && (cfg!(not(target_arch = "x86_64"))
                || arch::survey(code, site.at..site.end, &function_at)
                    .inspect_err(|error| outcome = Err(*error))
                    .is_ok_and(|findings| !findings.sites().is_empty()))
    });
    Ok(outcome?)
}
