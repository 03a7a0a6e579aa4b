//! Several NICs, on a stand-in for libibverbs whose calls sleep.

use anyhow::Result;
use mrcache::{Access, AddrRange, Registrar, Request};
use std::mem::ManuallyDrop;
use std::time::Instant;
use verbs_reg::{Domain, Verbs};

const SLEEP_MICROSECONDS: u32 = 20_000;

/// The microseconds that registering 64 MiB with `count` domains takes, and deregistering them.
pub fn register_with(count: usize) -> Result<Vec<f64>> {
    let path = std::env::current_exe()?.with_file_name("libibverbs.so.1");
    if !path.exists() {
        return Ok(Vec::new());
    }
    // SAFETY: the stand-in's source gives this type. It is never unloaded.
    let sleep = unsafe {
        let stand_in = ManuallyDrop::new(libloading::Library::new(path)?);
        *stand_in.get::<extern "C" fn(u32)>(b"stand_in_sleep")?
    };
    let domain = Domain::open_first()?;
    let verbs =
        (1..count).try_fold(Verbs::new(domain.clone()), |it, _| it.with_domain(domain.clone()))?;
    let request = Request::new(AddrRange::saturating(1 << 32, 64 << 20), Access::LOCAL_READ);
    sleep(SLEEP_MICROSECONDS);
    let start = Instant::now();
    let (key, registering) = (verbs.register(&request)?, start.elapsed());
    verbs.deregister(key)?;
    Ok([registering, start.elapsed() - registering].map(|it| it.as_secs_f64() * 1e6).into())
}
