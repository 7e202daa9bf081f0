//! Internal to Tidegate: the gateway. It offers no stable Rust API.

mod body;
mod edge;
mod envelope;
mod replies;
mod schema;
