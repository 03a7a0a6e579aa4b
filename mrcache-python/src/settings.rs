//! Keyword arguments as settings.

use crate::types;
use mrcache::{Config, Source};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat};

/// The settings under which a registrar is called only from inside the program's calls to the cache.
const ON_CALLERS_ONLY: &str = "background=off,fork=keep";

/// The defaults, overridden by the environment and then by the keywords that are not `None`.
pub(crate) fn read(py: Python<'_>, keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Config> {
    let mut config = Config::from_env();
    for (key, value) in keywords.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        // Rust shows 4e9 as a whole number, and Python does not.
        let number = value.cast::<PyFloat>().map(|number| number.value().to_string());
        let value = number.or_else(|_| value.str().map(|text| text.to_string()))?;
        let option = format!("{key}={value}");
        config = config.and_then(|config| config.with_options(&option));
    }
    config.map_err(|error| types::cache_error(py, &error))
}

/// A thread of the library that wanted the GIL would stall each fork and the exit, and most
/// transports' agents are not safe to call from it.
pub(crate) fn for_callables(py: Python<'_>, config: Config) -> PyResult<Config> {
    for setting in config.settings().filter(|setting| setting.source() == Source::Code) {
        let option = format!("{}={}", setting.key(), setting.value());
        let instead = match option.as_str() {
            "background=on" => "call `reclaim()` now and then",
            "fork=unpin" => "use `os.register_at_fork(before=cache.flush)`",
            _ => continue,
        };
        let text = format!(
            "`{option}` would run Python callables outside any call to the cache; {instead}"
        );
        return Err(types::error(py, "BadOption", text, None));
    }
    config.with_options(ON_CALLERS_ONLY).map_err(|error| types::cache_error(py, &error))
}
