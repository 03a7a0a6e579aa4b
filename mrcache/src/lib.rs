//! A memory registration cache for RDMA transports.
