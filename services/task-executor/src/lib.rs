//! Internal to Tidegate: the task executor.
