//! Finding out whether the process can change pages without going through libc.
//!
//! All code that is mapped from files is read, and its system calls that may change pages are
//! patched. A call that cannot be patched is a blind spot, and so is a ring of io_uring.
//!
//! No request does any of this. A library is read as the loader maps it, and what was there before
//! as the first cache opens. Whatever is too large for that, or is not the loader's, is left to a thread.
//! Code is patched only while the loader has it and cannot unmap it.

mod functions;
mod image;
mod rings;
mod search;
mod statics;
mod thread;

pub(crate) use statics::drop_doubtful_sites;
pub(crate) use thread::catch_up;

use crate::hook::unread::{self, NewCode};
use crate::hook::verdict;
use crate::patch::text::Text;
use crate::patch::{self, Failure, is_shortage};
use crate::refusal::{because, named};
use crate::sys::file::File;
use crate::sys::kernel;
use crate::sys::loader::{while_loaded, with_code_at_rest};
use crate::sys::maps::{self, segments};
use image::{Image, Source};
use monitor_core::{Refusal, Unheard};
use mrcache_process::{Mapping, heap, keeping_errno, with_stack_room};
use search::{Calls, is_like_libc, is_program, search, unreadable};
use std::panic::catch_unwind;
use std::slice;

/// How many bytes of code a `dlopen` or an opening waits for. That is enough for a program with its
/// numerical libraries, so that its first request is cached.
const AT_ONCE: usize = 64 << 20;
/// The same, once requests have to wait for the thread anyway.
const WHEN_BEHIND: usize = 1 << 20;

/// Searches and patches a library inside the loader's `mmap` of it. Returns whether that is done.
/// It logs nothing, because a log's subscriber may take any lock.
pub(crate) fn while_loading(code: &NewCode, fd: usize) -> bool {
    let read = || {
        let (mut path, file) = ([0; libc::PATH_MAX as usize], File::borrowed(fd));
        let segment = Mapping { name: kernel::path_of(fd as u32, &mut path)?, ..code.segment() };
        let image = Image::new(Source::File(&file)).ok()?;
        let mut budget = if unread::is_empty() { AT_ONCE } else { WHEN_BEHIND };
        if !spend(&mut budget, &segment, &image) {
            return None;
        }
        let Calls { text, unpatchable } = search(&segment, &image).ok()?;
        if !text.sites().is_empty() {
            let will_change = segment.writable || image.has_text_relocations();
            image.check().ok().filter(|()| !will_change)?;
            // SAFETY: no other thread knows of the code yet.
            if let Err(failure) = unsafe { patch::apply(&[text], &[], &[]) } {
                give_up(failure).ok()?;
            }
        }
        report(&segment, unpatchable).ok()
    };
    keeping_errno(|| catch_unwind(|| with_stack_room(read))).is_ok_and(|done| done.is_some())
}

/// Reads the code that is there as the first cache opens, or has the thread do so if there is much.
/// The code in `hooked` is left out, because the hooks on libc cover it.
///
/// Returns `false` after a shortage. The next opening then tries again, or a request starts the thread.
pub(crate) fn while_opening(hooked: &'static [Text]) -> bool {
    let read = |budget| {
        let all = |has_gaps| {
            Ok::<_, Refusal>(
                read_all(hooked, budget, has_gaps)? && rings::look(budget <= AT_ONCE, || ())?,
            )
        };
        unread::take_all(all).is_ok()
    };
    read(AT_ONCE) && (catch_up(hooked) || read(usize::MAX))
}

/// Reads all the code in the process. Returns `false` if that is more than the
/// `budget`. If the record `has_gaps`, some code may have come and gone without being read.
fn read_all(hooked: &[Text], mut budget: usize, has_gaps: bool) -> Result<bool, Refusal> {
    let is_wanted = |it: &Mapping<'_>| {
        it.inode != 0 && !it.shared && !hooked.iter().any(|text| text.range().overlaps(it.range))
    };
    let mut all = Vec::new();
    with_code_at_rest(|mappings| {
        for it in segments(mappings).filter(is_wanted) {
            heap::push(
                &mut all,
                (Mapping { name: &[], ..it }, heap::collect(it.name.iter().copied())?),
            )?;
        }
        Ok(())
    })?;
    all.sort_unstable_by_key(|(segment, _)| std::cmp::Reverse(segment.range.len()));
    let mut is_done = true;
    for (segment, name) in &all {
        if !read_loaded(&Mapping { name, ..*segment }, false, &mut budget)? {
            (is_done, budget) = (false, budget.min(WHEN_BEHIND));
        }
    }
    if has_gaps {
        verdict::flush();
    }
    Ok(is_done)
}

/// Reads a mapping that the hooks have recorded.
fn read_new(code: &NewCode, hooked: &[Text]) -> Result<(), Refusal> {
    let segment = code.segment();
    if !hooked.iter().any(|text| text.range().overlaps(segment.range)) {
        let has_changed =
            || File::status_at(segment.name).is_ok_and(|now| code.may_differ_from(&now));
        let (had_changed, mut budget) = (has_changed(), usize::MAX);
        read_loaded(&segment, code.is_loaders, &mut budget)?;
        // Nobody can tell any more what the file's earlier code did.
        if had_changed || has_changed() {
            verdict::flush();
        }
    }
    Ok(())
}

/// Deals with code that may have run already, or be gone. Returns `false` if it is more than the
/// `budget`. Only a shortage is an error, so that the caller tries again.
fn read_loaded(
    segment: &Mapping<'_>,
    is_loaders: bool,
    budget: &mut usize,
) -> Result<bool, Refusal> {
    let read = |image: &Image<'_>| {
        spend(budget, segment, image).then(|| search(segment, image)).transpose()
    };
    let outcome = with_image(segment, read).and_then(|calls| {
        let Some(Calls { text, unpatchable }) = calls else { return Ok(false) };
        let is_patched = !text.sites().is_empty() && patch_loaded(segment, &text, is_loaders)?;
        if is_patched {
            verdict::flush();
            rings::may_have_missed_one();
        }
        report(segment, unpatchable).map(|()| true)
    });
    outcome.or_else(|failure| give_up(failure).map(|()| true))
}

/// Runs `body` on the object that `segment` belongs to.
fn with_image<T>(
    segment: &Mapping<'_>,
    body: impl FnOnce(&Image<'_>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let run =
        |source: Source<'_>| body(&Image::new(source).map_err(|it| unreadable(segment, &it))?);
    let open = |path| {
        File::status_at(path).and_then(|status| match status.st_ino == segment.inode {
            true if status.st_mode & libc::S_IFMT == libc::S_IFREG => File::open(path).map(Some),
            true => Ok(None),
            false => Err(std::io::ErrorKind::NotFound.into()),
        })
    };
    // The program's own file can still be had if it is deleted, or in a folder closed to this user.
    let file = open(segment.name).or_else(|error| match search::is_program(segment) {
        true if !is_shortage(&error) => open(b"/proc/thread-self/exe"),
        _ => Err(error),
    });
    match file {
        Ok(Some(file)) => run(Source::File(&file)),
        // A device, such as `/dev/zero`, holds no code but what the program generates.
        Ok(None) => run(Source::Memory(&[], None)),
        Err(error) if is_shortage(&error) => Err(unreadable(segment, &error)),
        Err(_) => {
            let read =
                |mappings: &[Mapping<'_>]| run(Source::Memory(mappings, find(segment, mappings)));
            let result = maps::list(read).map_err(|it| unreadable(segment, &it))?;
            // Nobody can tell any more what code that has gone did.
            if !maps::list(|mappings| find(segment, mappings).is_some()).unwrap_or(false) {
                verdict::flush();
            }
            result
        }
    }
}

/// The start of `segment` among the `mappings`, if it is still there.
fn find<'a>(segment: &Mapping<'_>, mappings: &[Mapping<'a>]) -> Option<Mapping<'a>> {
    let origin = |it: &Mapping<'_>| (it.range.start() as u64).wrapping_sub(it.offset);
    // A stacked file system may show another inode here than to `fstat`.
    let is_same_file = |it: &Mapping<'_>| it.inode == segment.inode || it.name == segment.name;
    segments(mappings).find(|it| {
        it.range.overlaps(segment.range) && origin(it) == origin(segment) && is_same_file(it)
    })
}

/// Patches code that other threads may be running. Returns whether its calls may have gone unheard.
fn patch_loaded(segment: &Mapping<'_>, text: &Text, is_loaders: bool) -> Result<bool, Failure> {
    let first = text.range().start() + text.sites()[0].0.at;
    let patch = |is_loaded: bool| {
        let outcome = with_code_at_rest(|mappings| {
            Ok(match find(segment, mappings) {
                // SAFETY: the loader has it, and cannot unmap it meanwhile.
                Some(now) if is_loaded && !now.writable => unsafe {
                    patch::apply(slice::from_ref(text), &[], mappings)
                },
                Some(_) if is_loaded || !is_loaders => {
                    Err(Failure::Lasting(because(format_args!(
                        "{} has system calls of its own, which cannot be patched where the program has mapped it",
                        named(segment.name)
                    ))))
                }
                _ => Ok(true),
            })
        });
        outcome.map_err(Failure::Shortage)?
    };
    match is_program(segment) {
        true => patch(true),
        false => while_loaded(first, segment.name, || patch(true))?.unwrap_or_else(|| patch(false)),
    }
}

/// Takes the segment's code from the `budget`, unless there is too much of it.
fn spend(budget: &mut usize, segment: &Mapping<'_>, image: &Image<'_>) -> bool {
    let left = budget.checked_sub(image.code(segment).map(|section| section.len()).sum());
    *budget = left.unwrap_or(*budget);
    left.is_some() || is_like_libc(segment.name)
}

fn report(segment: &Mapping<'_>, unpatchable: Option<(Unheard, usize)>) -> Result<(), Failure> {
    let Some((unheard, offset)) = unpatchable else { return Ok(()) };
    let path = named(segment.name);
    let why = format_args!(
        "{path} makes a system call of its own, at offset {offset:#x}, that cannot be patched"
    );
    Ok(verdict::publish(unheard, why)?)
}

/// Makes a lasting failure a blind spot.
fn give_up(failure: Failure) -> Result<(), Refusal> {
    match failure {
        Failure::Shortage(why) => Err(why),
        Failure::Lasting(why) => Ok(verdict::publish(Unheard::Anything, why)?),
    }
}
