//! Internal to Tidegate. It offers no stable Rust API.
//!
//! Decides where a call goes and whether it may ([`routing`], with the guards of [`security`]), and takes it there
//! ([`forward`], over the back ends of [`upstream`]). It knows nothing of listeners or durable calls.

#![allow(missing_docs, reason = "only the gateway's other crates use this one, and most names say enough")]

pub mod edits;
pub mod forward;
pub mod limits;
pub mod origin;
pub mod routing;
pub mod security;
pub mod settings;
pub mod upstream;
