//! REST, Connect and gRPC-Web through a real gateway, byte by byte.

#![allow(clippy::unwrap_used)]

mod bad_input;
mod client;
mod connect;
mod cors;
mod durable;
mod releases;
mod rest;
mod schemas;
mod spellings;
mod streams;
mod tap;
mod values;
mod web;
