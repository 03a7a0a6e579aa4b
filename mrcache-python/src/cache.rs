//! The cache as Python sees it.

use crate::handle::Handle;
use crate::interpreter::in_destructor;
use crate::memory::{Memory, Owner};
use crate::protocols::memory_of;
use crate::registrar::{Backend, Callables};
use crate::shared::{Share, Shared};
use crate::{call, settings, types};
use mrcache::{Access, AcquireOptions, AddrRange, Attempt, Capabilities, Error};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use pyo3::{PyTraverseError, PyVisit};
use std::ptr;
use std::sync::{Arc, OnceLock};
use verbs_reg::{Domain, Verbs};

const PLAIN: AcquireOptions = AcquireOptions::new();

pub(crate) type Engine = mrcache::Cache<Backend>;

/// Keeps registrations, and retires them when their memory is freed or replaced.
///
/// `register(request)` registers `request.nbytes` bytes at `request.address` and returns a key,
/// which may be any object. `deregister(key)` undoes that. Both run only inside calls to the cache
/// or to its handles, on the caller's thread. An exception of theirs is raised as it is.
///
/// `alignment` and `largest_registration` declare what the device needs, in bytes. With
/// `exact_ranges` nothing is rounded or merged, and `managed_memory` says that `register` takes such
/// memory. `pins_pages` says that it makes every page resident, which lets even the first large miss
/// be quick. Other keywords are settings, such as `max_bytes="4G"`, and override the `MRCACHE_` variables.
#[pyclass(frozen, weakref, module = "mrcache")]
pub(crate) struct Cache {
    engine: Shared<Engine>,
    callables: Option<Arc<Callables>>,
    /// What keeps a verbs domain allocated.
    owner: Option<Py<PyAny>>,
}

impl Cache {
    #[inline]
    pub(crate) fn share<'py>(&self, py: Python<'py>) -> PyResult<Share<'py, Engine>> {
        self.engine.share(py, "cache")
    }

    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let share = self.share(py)?;
        let engine = &*share;
        call::slowly(py, || work(engine), |value| value)
    }

    /// Each step is inlined, as copying their results would take a fifth of a hit.
    #[inline(always)]
    fn hold<'py>(
        slf: &Bound<'py, Self>,
        memory: Memory,
        access: Access,
        uncached: bool,
    ) -> PyResult<Bound<'py, Handle>> {
        let py = slf.py();
        let hit = |engine: &Engine| engine.quick_hit(memory.address, memory.nbytes, access, &PLAIN);
        let is_plain = memory.device.is_none() && !uncached;
        let handle = match is_plain.then(|| slf.get().engine.with(py, hit)).flatten() {
            Some(Ok(registration)) => Handle::new(registration, memory, slf.as_any()),
            failed => {
                let attempt = failed.and_then(Result::err).unwrap_or_default();
                return Bound::new(py, Self::go_on(slf, memory, access, uncached, attempt)?);
            }
        };
        Bound::new(py, handle)
    }

    /// A hit that needs a check, which keeps the GIL too, or else a miss.
    #[inline(never)]
    fn go_on(
        slf: &Bound<'_, Self>,
        memory: Memory,
        access: Access,
        uncached: bool,
        attempt: Attempt,
    ) -> PyResult<Handle> {
        let (py, address, nbytes) = (slf.py(), memory.address, memory.nbytes);
        let engine = slf.get().share(py)?;
        let options = if uncached { PLAIN.uncached() } else { PLAIN };
        let options = memory.device.map_or(options, |kind| options.kind(kind));
        let mut memory = Some(memory);
        let mut wrap =
            |registration| Handle::new(registration, memory.take().expect("once"), slf.as_any());
        let find = || engine.go_on_finding(address, nbytes, access, &options, attempt);
        // An error will come again below.
        if let Some(hit) = call::quickly(py, || find().ok().flatten().map(&mut wrap))? {
            return Ok(hit);
        }
        let engine = &*engine;
        call::slowly(py, || engine.acquire_with(address, nbytes, access, options), wrap)
    }
}

#[pymethods]
impl Cache {
    #[new]
    #[pyo3(signature = (register, deregister, *, alignment=0, largest_registration=0,
        exact_ranges=false, managed_memory=false, pins_pages=false, **settings))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        register: Bound<'_, PyAny>,
        deregister: Bound<'_, PyAny>,
        alignment: usize,
        largest_registration: usize,
        exact_ranges: bool,
        managed_memory: bool,
        pins_pages: bool,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let py = register.py();
        for (name, object) in [("register", &register), ("deregister", &deregister)] {
            if !object.is_callable() {
                let text = format!("`{name}` must be callable, not {}", object.get_type().name()?);
                return Err(PyTypeError::new_err(text));
            }
        }
        let config = settings::for_callables(py, settings::read(py, settings)?)?;
        let declared =
            Capabilities::new().alignment(alignment).largest_registration(largest_registration);
        let declared = if exact_ranges { declared.exact_ranges() } else { declared };
        let declared = if managed_memory { declared.managed_memory() } else { declared };
        let declared = if pins_pages { declared.pins_pages() } else { declared };
        let callables = Arc::new(Callables {
            register: register.unbind(),
            deregister: deregister.unbind(),
            capabilities: declared,
            cache: OnceLock::new(),
        });
        let backend = Backend::Callables(callables.clone());
        let engine = call::slowly(py, || Engine::new(backend, config), Arc::new)?;
        callables.cache.get_or_init(|| Arc::downgrade(&engine));
        Ok(Self { engine: Shared::new(engine), callables: Some(callables), owner: None })
    }

    /// A cache that registers with libibverbs itself, without the GIL. Its keys are `Region`s.
    ///
    /// `pd` is the address of a `struct ibv_pd`. It must stay allocated until the cache is closed
    /// and its last handle released. `owner` is any object that is to be kept alive for that long.
    #[staticmethod]
    #[pyo3(signature = (pd, *, owner=None, **settings))]
    fn verbs(
        py: Python<'_>,
        pd: usize,
        owner: Option<Py<PyAny>>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let config = settings::read(py, settings)?;
        // SAFETY: the caller's promise, as with any address that `ctypes` is given.
        let domain =
            py.detach(|| unsafe { Domain::from_raw(ptr::with_exposed_provenance_mut(pd)) });
        let domain = domain.map_err(|cause| types::error(py, "RegistrarFailed", cause, None))?;
        let backend = Backend::Verbs(Verbs::new(domain));
        let engine = call::slowly(py, || Engine::new(backend, config), Arc::new)?;
        Ok(Self { engine: Shared::new(engine), callables: None, owner })
    }

    /// A handle on a registration that covers `buffer`, which it keeps alive.
    ///
    /// That is any contiguous object with the buffer protocol or DLPack, on the host or on a GPU.
    /// With `uncached`, exactly its bytes are registered, and only until the handle is released.
    #[pyo3(signature = (buffer, access=0, *, uncached=false))]
    fn acquire<'py>(
        slf: &Bound<'py, Self>,
        buffer: &Bound<'_, PyAny>,
        access: u32,
        uncached: bool,
    ) -> PyResult<Bound<'py, Handle>> {
        let access = types::access_from(access)?;
        Self::hold(slf, memory_of(buffer, access)?, access, uncached)
    }

    /// As `acquire`, for host or device memory that the caller keeps alive.
    #[pyo3(signature = (address, nbytes, access=0, *, uncached=false))]
    fn acquire_address<'py>(
        slf: &Bound<'py, Self>,
        address: usize,
        nbytes: usize,
        access: u32,
        uncached: bool,
    ) -> PyResult<Bound<'py, Handle>> {
        let memory = Memory { address, nbytes, device: None, owner: Owner::Nobody };
        Self::hold(slf, memory, types::access_from(access)?, uncached)
    }

    /// Registers a pool outright, which then serves every request inside it, whatever the monitors
    /// and the limits. A request must name the same rights, unless the cache has `rights="any"`.
    /// The caller promises that nobody discards its pages meanwhile.
    ///
    /// Keep the handle: its release ends the pool.
    #[pyo3(signature = (buffer, access=0))]
    fn register(slf: &Bound<'_, Self>, buffer: &Bound<'_, PyAny>, access: u32) -> PyResult<Handle> {
        let (py, access) = (slf.py(), types::access_from(access)?);
        let (memory, share) = (memory_of(buffer, access)?, slf.get().share(py)?);
        let (engine, address, nbytes) = (&*share, memory.address, memory.nbytes);
        let options = memory.device.map_or(PLAIN, |kind| PLAIN.kind(kind));
        let register = || engine.register(address, nbytes, access, options);
        call::slowly(py, register, |pool| Handle::of_pool(pool, memory, slf.as_any()))
    }

    /// Retires the entries that overlap these bytes, for a change that no monitor can see.
    fn invalidate(&self, py: Python<'_>, address: usize, nbytes: usize) -> PyResult<()> {
        self.share(py)?.invalidate(AddrRange::saturating(address, nbytes));
        Ok(())
    }

    /// Deregisters the memory that has been freed, on the host or on a GPU, unless a handle holds it.
    fn reclaim(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, Engine::reclaim)
    }

    /// Retires every entry, and deregisters those that no handle holds.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, Engine::flush)
    }

    /// What the cache has done since it was opened, or since the fork that made this process.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        types::counters(py, &self.run(py, |engine| Ok(engine.counters()))?)
    }

    /// Every setting as it stands, with each value in a form that a new cache takes.
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let share = self.share(py)?;
        share.config().settings().map(|it| (it.key(), it.value().to_string())).into_py_dict(py)
    }

    /// The names of the monitors that are in use now.
    fn monitors(&self, py: Python<'_>) -> PyResult<Vec<&'static str>> {
        self.run(py, |engine| Ok(engine.monitors().collect()))
    }

    /// Deregisters all that no handle holds, and the rest as the handles are released.
    ///
    /// Leaving the cache's `with` block does this too, and so does its collection. A second call
    /// does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(share) = self.engine.close(py) else { return Ok(()) };
        let engine = &*share;
        call::slowly(py, || engine.flush(), drop)
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get().share(slf.py())?;
        Ok(slf)
    }

    #[pyo3(signature = (_class, _exception, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        _class: &Bound<'_, PyAny>,
        _exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.close(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        if let Some(callables) = &self.callables {
            visit.call(&callables.register)?;
            visit.call(&callables.deregister)?;
        }
        visit.call(&self.owner)
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        in_destructor(|py| self.close(py));
    }
}
