//! The flags of each role.

pub(crate) mod task_executor;
