//! The flags of each role.
