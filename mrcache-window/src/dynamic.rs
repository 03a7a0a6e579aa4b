//! Windows to which each rank attaches memory on its own.
//!
//! Attach and detach share one lock. Lookups share another, which guards only the map of copies,
//! and read even this rank's own table as a peer would. Neither lock is held while the embedder's
//! code runs.

use crate::agree::{self, Subject};
use crate::directory::{Descriptor, Directory, fresh_id};
use crate::exposed::Exposed;
use crate::table::{Lookup, Region, Snapshot, Table, Writer};
use crate::{Error, ErrorKind, Group, Remote, RemoteRead, Windows};
use mrcache::{Access, AcquireOptions, Registrar};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Regions that come and go, and that peers find by address with no help from their owner.
///
/// All methods but `free` may be called from many threads at once. Dropping the window releases
/// this rank's table and regions and tells nobody; [`free`](Self::free) waits.
pub struct DynamicWindow<R: Registrar> {
    // Dropped in this order: the table is withdrawn before the regions that it lists.
    published: Exposed<R>,
    table: Table,
    attached: Mutex<Writer<Exposed<R>>>,
    /// Only of the ranks that have been addressed.
    copies: Mutex<BTreeMap<usize, Arc<Snapshot>>>,
    directory: Directory,
    reader: Box<dyn RemoteRead>,
    windows: Windows<R>,
}

impl<R: Registrar> DynamicWindow<R> {
    pub(crate) fn new(
        windows: &Windows<R>,
        group: &dyn Group,
        reader: Box<dyn RemoteRead>,
    ) -> Result<Self, Error> {
        let prepare = || {
            let id = fresh_id();
            let (table, writer) = Writer::new(id, windows.capacity)?;
            let (range, exact) = (table.range(), AcquireOptions::new().uncached());
            let published =
                windows.expose(range.start(), range.len(), Access::REMOTE_READ, exact)?;
            let descriptor = Descriptor { base: published.remote, len: range.len() as u64, id };
            Ok(((published, table, Mutex::new(writer)), descriptor))
        };
        let ((published, table, attached), directory) =
            Directory::exchange(group, Subject::DynamicWindow, prepare)?;
        let (copies, windows) = (Mutex::default(), windows.clone());
        Ok(Self { published, table, attached, copies, directory, reader, windows })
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
        let (start, size) = (addr as u64, len as u64);
        // Once so as not to pin in vain, and again because the lock is not held meanwhile.
        lock(&self.attached).admit(start, size)?;
        let exposed = self.windows.expose(addr, len, access, options)?;
        let mut attached = lock(&self.attached);
        attached.admit(start, size)?;
        attached.insert(&self.table, Region { start, len: size, remote: exposed.remote }, exposed);
        Ok(())
    }

    /// Withdraws the region that starts at `addr`. No lookup that begins afterwards finds it.
    /// Peers must have finished with what they resolved earlier.
    ///
    /// If its deregistration fails, the region is withdrawn all the same.
    pub fn detach(&self, addr: usize) -> Result<(), Error> {
        let exposed = lock(&self.attached).remove(&self.table, addr as u64)?;
        exposed.release()
    }

    /// Where `len` bytes at `addr` on `rank` are. They must lie in one attached region.
    ///
    /// It costs one read of 64 bytes, and one or two more reads if the target's table has changed.
    /// A lookup on this rank itself costs none.
    pub fn resolve(&self, rank: usize, addr: u64, len: u64) -> Result<Remote, Error> {
        let Descriptor { base, len: table_len, id } = self.directory.get(rank)?;
        let read = |offset: usize, into: &mut [u8]| {
            if rank == self.directory.rank {
                self.table.read(offset, into);
                return Ok(());
            }
            let failed = |cause| Error::io(ErrorKind::Read, "reading its table failed", &cause);
            self.reader.read(rank, base.plus(offset as u64), into).map_err(failed)
        };
        let known = lock(&self.copies).get(&rank).cloned();
        let lookup = Lookup { read: &read, id, table_len, timeout: self.windows.timeout };
        let copy = lookup.refresh(known.as_ref()).map_err(|error| error.on(rank))?;
        if copy.is_whole() && known.is_none_or(|known| !Arc::ptr_eq(&known, &copy)) {
            // This may replace a newer copy, which costs the next lookup a refresh and no more.
            lock(&self.copies).insert(rank, Arc::clone(&copy));
        }
        copy.find(addr, len).map_err(|error| error.on(rank))
    }

    /// Collective: waits for every rank, then withdraws the table and detaches what is left.
    /// Complete your own transfers first. The window is gone even after an error.
    pub fn free(self, group: &dyn Group) -> Result<(), Error> {
        let Self { published, table, attached, directory, .. } = self;
        agree::free(group, directory.window_id(), move || {
            let result = published.release();
            drop(table);
            let attached = attached.into_inner().unwrap_or_else(PoisonError::into_inner);
            attached.into_values().map(Exposed::release).fold(result, Result::and)
        })
    }
}

/// Only this crate's code runs under the locks, and it leaves no state half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<R: Registrar> fmt::Debug for DynamicWindow<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynamicWindow").field("table", &self.table.range()).finish_non_exhaustive()
    }
}
