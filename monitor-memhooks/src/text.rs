//! The loaded code that needs hooks, and the sites in it.
//!
//! Sites are looked for in the file, where no other patcher or debugger has been.

use crate::arch::{self, Site};
use crate::scratch::Scratch;
use monitor_core::{AddrRange, Refusal, internal};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A line of the process's list of mappings.
#[derive(Clone)]
pub(crate) struct Mapping {
    pub(crate) range: AddrRange,
    pub(crate) is_code: bool,
    pub(crate) is_writable: bool,
    pub(crate) offset: u64,
    pub(crate) path: PathBuf,
}

/// The executable segment of one object.
#[derive(Clone)]
pub(crate) struct Text {
    pub(crate) range: AddrRange,
    pub(crate) path: PathBuf,
    /// Where the segment starts in the file.
    pub(crate) offset: u64,
    /// Whether it stays loaded for good.
    pub(crate) is_resident: bool,
    /// Each site, with its original bytes.
    pub(crate) sites: Vec<(Site, Vec<u8>)>,
}

/// Whether the library at `path` makes memory calls on libc's behalf. Safe on the event path.
///
/// Old glibc has wrappers in libpthread. UCX diverts `brk` to an instruction of its own.
pub(crate) fn needs_hooks(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libpthread.so", "libpthread-2.", "libucm.so"]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}

pub(crate) fn mappings() -> Result<Vec<Mapping>, Refusal> {
    // The first is empty once the main thread has exited. Under an emulator the second is the
    // emulator's own, in which none of our code is executable.
    fs::read("/proc/self/maps")
        .and_then(|all| if all.is_empty() { fs::read("/proc/thread-self/maps") } else { Ok(all) })
        .and_then(|all| all.split_inclusive(|&byte| byte == b'\n').map(parse_line).collect())
        .map_err(|error| Refusal::new(format!("cannot read /proc/self/maps: {error}")))
}

fn parse_line(line: &[u8]) -> io::Result<Mapping> {
    // Core's parser cuts a long path short, and package managers for clusters make long ones.
    let path = line.iter().position(|&byte| byte == b'/').map(|at| line[at..].trim_ascii_end());
    let (mut rest, mut parsed) = (line, None);
    let keep = |mapping: &internal::Mapping<'_>| {
        parsed = Some(Mapping {
            range: mapping.range,
            is_code: mapping.readable && mapping.executable,
            is_writable: mapping.writable,
            offset: mapping.offset,
            path: OsStr::from_bytes(path.unwrap_or(mapping.name)).into(),
        });
        ControlFlow::Break(())
    };
    internal::parse_mappings(|buffer| rest.read(buffer), keep)?;
    parsed.ok_or(io::ErrorKind::InvalidData.into())
}

/// The executable mappings. Patching splits a segment, so the pieces are joined again.
pub(crate) fn segments(mappings: &[Mapping]) -> Vec<Mapping> {
    let mut segments: Vec<Mapping> = Vec::new();
    for next in mappings.iter().filter(|mapping| mapping.is_code) {
        // The list may repeat a piece if it changes while it is read.
        let bias = |mapping: &Mapping| (mapping.range.start() as u64).wrapping_sub(mapping.offset);
        match segments.last_mut() {
            Some(last)
                if next.range.start() <= last.range.end()
                    && (&last.path, bias(last)) == (&next.path, bias(next)) =>
            {
                last.range = last.range.hull(next.range);
            }
            _ => segments.push(next.clone()),
        }
    }
    segments
}

/// The segments that contain the `anchors`, which stay loaded.
pub(crate) fn resident(anchors: &[usize]) -> Result<Vec<Text>, Refusal> {
    let mut segments = segments(&mappings()?);
    let holds = |segment: &Mapping, addr| segment.range.contains(AddrRange::saturating(addr, 1));
    segments.retain(|segment| anchors.iter().any(|&anchor| holds(segment, anchor)));
    if !anchors.iter().all(|&anchor| segments.iter().any(|segment| holds(segment, anchor))) {
        return Err(Refusal::new("libc's code cannot be read"));
    }
    let scan = |segment: &Mapping| {
        let (start, len) = (segment.range.start() as *const u8, segment.range.len());
        // SAFETY: the segment is readable, and stays loaded.
        let loaded = unsafe { std::slice::from_raw_parts(start, len) };
        // After an upgrade or a `chroot` the path leads nowhere, or to another build.
        let mut file = read_file(segment).ok();
        let code = file.as_mut().map(|file| &*file.bytes());
        Text::new(segment, code.filter(|code| code.get(..256) == loaded.get(..256)).unwrap_or(loaded), true)
    };
    segments.iter().map(scan).collect()
}

/// The other segments that need hooks. They may be unloaded at any time.
pub(crate) fn others(resident: &[Text]) -> Result<Vec<Text>, Refusal> {
    let scan = |segment: &Mapping| {
        let mut file = read_file(segment).map_err(|error| {
            Refusal::new(format!("cannot read {}: {error}", segment.path.display()))
        })?;
        Text::new(segment, file.bytes(), false)
    };
    segments(&mappings()?)
        .iter()
        .filter(|segment| needs_hooks(segment.path.as_os_str().as_bytes()))
        .filter(|segment| !resident.iter().any(|text| text.range.overlaps(segment.range)))
        .map(scan)
        .collect()
}

/// Not on the heap: freeing a block this large would raise glibc's thresholds for the program.
fn read_file(segment: &Mapping) -> io::Result<Scratch> {
    let mut file = File::open(&segment.path)?;
    file.seek(SeekFrom::Start(segment.offset))?;
    let in_file = file.metadata()?.len().saturating_sub(segment.offset) as usize;
    let mut code = Scratch::anonymous(segment.range.len())?;
    file.read_exact(&mut code.bytes()[..in_file.min(segment.range.len())])?;
    Ok(code)
}

impl Text {
    fn new(segment: &Mapping, code: &[u8], is_resident: bool) -> Result<Self, Refusal> {
        let sites = arch::find_sites(code).map_err(|unknown| {
            Refusal::new(format!(
                "{} makes a memory call at offset {:#x} in a way that cannot be patched",
                segment.path.display(),
                segment.offset + unknown.offset as u64,
            ))
        })?;
        let sites = sites.into_iter().map(|site| (site, code[site.at..site.end].to_vec())).collect();
        Ok(Self { range: segment.range, path: segment.path.clone(), offset: segment.offset, is_resident, sites })
    }
}
