//! Every way that pages change. A new monitor or registrar inherits them all.

mod discarded;
mod file_side;
mod forked;
mod freed;
mod kept;
mod mapped_over;
mod raced;
mod unmapped;

use crate::outcome::{Attempt, Setback};
use crate::route::Route;
use crate::span::{ANONYMOUS, HUGE_PAGE, Span, checked};
use crate::way::Way;
use std::io;

/// The ways, under their headings in the coverage table.
pub(crate) const GROUPS: &[(&str, &[Way])] = &[
    ("Unmapped", unmapped::WAYS),
    ("Mapped over", mapped_over::WAYS),
    ("Discarded in place", discarded::WAYS),
    ("By the allocator, libc and the loader", freed::WAYS),
    ("From the file's side", file_side::WAYS),
    ("In a race", raced::WAYS),
    ("Forks", forked::WAYS),
    ("Calls that leave pinned pages in place", kept::WAYS),
];

/// The flags of a 2 MiB hugetlb page.
const HUGETLB: i32 = ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;

/// A hugetlb page, and a buffer in its second half: one that a short length does not reach.
fn huge_page() -> Attempt<(Span, Span)> {
    let page = Span::vacant(HUGE_PAGE)
        .map(Route::Unheard, HUGETLB | libc::MAP_FIXED_NOREPLACE, None)
        .map_err(no_huge_page)?;
    Ok((page, Span { addr: page.addr + HUGE_PAGE / 2, len: testkit::page_size() }))
}

fn no_huge_page(error: io::Error) -> Setback {
    Setback::Skip(format!("no 2 MiB hugetlb page is free; raise vm.nr_hugepages: {error}"))
}

/// Attaches a new System V segment at `span`. It is destroyed when it is detached.
fn attach_segment(span: Span, route: Route, flags: i32) -> io::Result<Span> {
    // SAFETY: the segment is new, and the address is scratch memory.
    unsafe {
        let id = checked(libc::shmget(libc::IPC_PRIVATE, span.len, 0o600))?;
        let attached = route.call(libc::SYS_shmat, &[id as usize, span.addr, flags as usize]);
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        attached.map(|_| span)
    }
}
