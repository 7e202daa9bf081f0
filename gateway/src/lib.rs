//! Internal to Tidegate: the gateway. It offers no stable Rust API.

mod body;
mod envelope;
mod replies;
mod schema;
