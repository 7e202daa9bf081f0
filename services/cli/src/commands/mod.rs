//! The commands that call a running Tidegate.
