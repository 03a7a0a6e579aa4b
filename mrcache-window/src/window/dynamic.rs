//! Windows to which each rank attaches memory on its own.
//!
//! Attach and detach share one lock. Lookups share another, which guards only the map of copies,
//! and read even this rank's own table as a peer would. Neither lock is held while the embedder's
//! code runs. They are `std`'s, because waiting for one of `parking_lot`'s may allocate, and a
//! detach must work without memory.

use crate::collective::agree::{self, Subject};
use crate::collective::directory::{Descriptor, Directory, fresh_id};
use crate::memory::exposed::{Exposed, Exposer};
use crate::memory::unforked::Unforked;
use crate::table::{Lookup, Region, Snapshot, Table, Writer};
use crate::{Error, ErrorKind, Group, Remote, RemoteRead};
use mrcache::{Access, AcquireOptions, Registrar};
use mrcache_process::{heap, lock};
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// Regions that come and go, and that peers find by address with no help from their owner.
///
/// All methods but `free` may be called from many threads at once. Dropping the window releases
/// this rank's table and regions and tells nobody; [`free`](Self::free) waits.
/// In a forked child its calls give [`ErrorKind::Forked`], and dropping it leaves them alone.
pub struct DynamicWindow<R: Registrar> {
    part: Unforked<Part<R>>,
    directory: Directory,
    exposer: Exposer<R>,
    timeout: Duration,
}

/// What this rank has of the window.
struct Part<R: Registrar> {
    // Dropped in this order: the table is withdrawn before the regions that it lists.
    published: Exposed<R>,
    table: Table,
    attached: Mutex<Writer<Exposed<R>>>,
    /// The last whole copy of the table of each rank that has been addressed.
    copies: Mutex<HashMap<usize, Snapshot, BuildHasherDefault<DefaultHasher>>>,
    reader: Box<dyn RemoteRead>,
}

impl<R: Registrar> Part<R> {
    /// Finds a range in the copy of a rank's table, which it first renews if that is out of date.
    fn find(&self, lookup: &Lookup, rank: usize, addr: u64, len: u64) -> Result<Remote, Error> {
        let header = lookup.header()?;
        if let Some(known) = lock(&self.copies).get(&rank).filter(|known| known.is_of(header)) {
            return known.find(addr, len);
        }
        let copy = lookup.copy(header)?;
        let found = copy.find(addr, len);
        // To lose this copy, or a newer one, costs the next lookup a new copy and no more.
        let mut copies = lock(&self.copies);
        if copy.is_whole() && copies.try_reserve(1).is_ok() {
            copies.insert(rank, copy);
        }
        found
    }
}

impl<R: Registrar> DynamicWindow<R> {
    pub(crate) fn new(
        exposer: &Exposer<R>,
        capacity: usize,
        timeout: Duration,
        group: &dyn Group,
        reader: impl RemoteRead + 'static,
    ) -> Result<Self, Error> {
        let prepare = || {
            let (id, reader) = (fresh_id(), heap::boxed(reader)?);
            let (table, writer) = Writer::new(id, capacity)?;
            let (range, exact) = (table.range(), AcquireOptions::new().uncached());
            let published =
                exposer.expose(range.start(), range.len(), Access::REMOTE_READ, exact)?;
            let descriptor = Descriptor { base: published.remote(), len: range.len() as u64, id };
            let (attached, copies) = (Mutex::new(writer), Mutex::default());
            Ok((Part { published, table, attached, copies, reader }, descriptor))
        };
        let (part, directory) = Directory::exchange(group, Subject::DynamicWindow, prepare)?;
        Ok(Self { part: Unforked::new(part), directory, exposer: exposer.clone(), timeout })
    }

    /// Lets peers resolve `len` bytes at `addr`, which must overlap no attached region.
    ///
    /// The registration comes from the cache. Its key may reach more than the region, and may go
    /// on working after the detach: only [`resolve`](Self::resolve) keeps peers within bounds.
    pub fn attach(&self, addr: usize, len: usize, access: Access) -> Result<(), Error> {
        self.attach_with(addr, len, access, AcquireOptions::new())
    }

    /// As [`attach`](Self::attach), with options. With [`AcquireOptions::uncached`], the key
    /// reaches the region alone, and the detach revokes it.
    pub fn attach_with(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<(), Error> {
        let (part, start, size) = (self.part.get()?, addr as u64, len as u64);
        // The first check avoids pinning in vain. The second is needed because the lock is not
        // held meanwhile.
        lock(&part.attached).admit(start, size)?;
        let exposed = self.exposer.expose(addr, len, access, options)?;
        let mut attached = lock(&part.attached);
        attached.admit(start, size)?;
        attached.insert(
            &part.table,
            Region { start, len: size, remote: exposed.remote() },
            exposed,
        );
        Ok(())
    }

    /// Withdraws the region that starts at `addr`. No lookup that begins afterwards finds it.
    /// Peers must have finished with what they resolved earlier.
    ///
    /// If its deregistration fails, the region is withdrawn all the same.
    pub fn detach(&self, addr: usize) -> Result<(), Error> {
        let part = self.part.get()?;
        let exposed = lock(&part.attached).remove(&part.table, addr as u64)?;
        exposed.release()
    }

    /// Where `len` bytes at `addr` on `rank` are. They must lie in one attached region.
    ///
    /// It costs one read of 64 bytes, and one or two more reads if the target's table has changed.
    /// A lookup on this rank itself costs none.
    pub fn resolve(&self, rank: usize, addr: u64, len: u64) -> Result<Remote, Error> {
        let part = self.part.get()?;
        let Descriptor { base, len: table_len, id } = self.directory.get(rank)?;
        let read = |offset: usize, into: &mut [u8]| {
            if rank == self.directory.rank() {
                part.table.read(offset, into);
                return Ok(());
            }
            let failed = |cause: Error| cause.within(ErrorKind::Read, "reading its table failed");
            part.reader.read(rank, base.plus(offset as u64), into).map_err(failed)
        };
        let lookup = Lookup::new(&read, id, table_len, self.timeout);
        part.find(&lookup, rank, addr, len).map_err(|error| error.on(rank))
    }

    /// Collective: waits for every rank, then withdraws the table and detaches what is left.
    /// Complete your own transfers first. The window is gone even after an error.
    pub fn free(self, group: &dyn Group) -> Result<(), Error> {
        let Part { published, table, attached, reader: _reader, .. } = self.part.into_inner()?;
        agree::free(group, self.directory.window_id(), move || {
            let result = published.release();
            drop(table);
            let attached = attached.into_inner().unwrap_or_else(PoisonError::into_inner);
            attached.into_values().map(Exposed::release).fold(result, Result::and)
        })
    }
}

impl<R: Registrar> fmt::Debug for DynamicWindow<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.part.get().ok().map(|part| part.table.range());
        f.debug_struct("DynamicWindow").field("table", &table).finish_non_exhaustive()
    }
}
