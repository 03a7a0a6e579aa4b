//! The scenarios that every monitor and registrar runs.
