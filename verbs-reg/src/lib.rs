//! An mrcache registrar for libibverbs.
