//! Internal to Tidegate: the replicated journal.
