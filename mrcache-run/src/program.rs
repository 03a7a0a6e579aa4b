//! Finding the program, and refusing one that would run without our library and say nothing.

use crate::failure::Failure;
use crate::sys;
use object::elf::{DT_SONAME, FileHeader64, PT_INTERP};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{FileKind, NativeEndian};
use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

type Header = FileHeader64<NativeEndian>;
const ORDER: NativeEndian = NativeEndian;

/// The file that a shell would run for `name`.
pub(crate) fn find(name: &OsStr) -> Result<PathBuf, Failure> {
    let shown = name.display();
    if name.as_bytes().contains(&b'/') {
        return match Path::new(name).metadata() {
            Ok(_) => Ok(name.into()),
            Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
                Err(Failure::cannot_run(format!("cannot run {shown}: {cause}")))
            }
            Err(cause) => Err(Failure::not_found(format!("cannot find {shown}: {cause}"))),
        };
    }
    let folders = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    // `mpirun app` also looks in the working directory, so `mpirun mrcache-run app` has to.
    let folders = env::split_paths(&folders).chain([PathBuf::new()]);
    let mut files = folders.map(|folder| Path::new(".").join(folder).join(name));
    files.find(|file| file.is_file() && sys::may_execute(file)).ok_or_else(|| {
        Failure::not_found(format!("cannot find a program `{shown}` in PATH or in this folder"))
    })
}

pub(crate) fn check_preloadable(path: &Path) -> Result<(), Failure> {
    let raised = "the loader ignores LD_PRELOAD for a program that is set-user-ID or set-group-ID, \
                  or has file capabilities";
    let obstacle = if sys::raises_privileges(path) { Some(raised) } else { obstacle_in(path) };
    obstacle.map_or(Ok(()), |why| {
        Err(Failure::cannot_run(format!("cannot preload into {}: {why}", path.display())))
    })
}

/// A script has none, because the programs that it starts inherit the variable. A file that cannot
/// be read as ELF is left to the kernel.
fn obstacle_in(path: &Path) -> Option<&'static str> {
    let (start, ours) = (start_of(path, 4096)?, start_of("/proc/self/exe".as_ref(), 64)?);
    if !matches!(FileKind::parse(&*start), Ok(FileKind::Elf32 | FileKind::Elf64)) {
        return None;
    }
    let machine = Header::parse(&*ours).ok()?.e_machine(ORDER);
    let Some(header) = Header::parse(&*start).ok().filter(|it| it.e_machine(ORDER) == machine)
    else {
        return Some("it is built for another kind of processor");
    };
    let segments = header.program_headers(ORDER, &*start).ok()?;
    if let Some(loader) = segments.iter().find(|it| it.p_type(ORDER) == PT_INTERP) {
        let loader = String::from_utf8_lossy(loader.interpreter(ORDER, &*start).ok()??);
        return loader
            .contains("ld-musl")
            .then_some("it is built for musl, and the library for glibc");
    }
    // The loader has no loader either, but it has the name of a library, and it is small.
    let file = start_of(path, 1 << 20)?;
    let mut dynamic = segments.iter().filter_map(|it| it.dynamic(ORDER, &*file).ok()?).flatten();
    (!dynamic.any(|it| it.d_tag(ORDER) == DT_SONAME)).then_some(
        "it is linked statically; if it only starts the real program, put mrcache-run in front \
         of that one",
    )
}

/// The headers of an ELF file are at its start, and a program may be very large.
fn start_of(path: &Path, most: usize) -> Option<Vec<u8>> {
    let (file, mut bytes) =
        (path.is_file().then(|| File::open(path))?.ok()?, Vec::with_capacity(most));
    file.take(most as u64).read_to_end(&mut bytes).ok().map(|_| bytes)
}
