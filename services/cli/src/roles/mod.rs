//! The flags of each role.

pub(crate) mod gateway;
pub(crate) mod journal;
pub(crate) mod resource_manager;
pub(crate) mod task_executor;
