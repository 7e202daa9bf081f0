//! Internal to Tidegate: the resource manager.
