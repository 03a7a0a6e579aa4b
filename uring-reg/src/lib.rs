//! An mrcache registrar for io_uring fixed buffers.
