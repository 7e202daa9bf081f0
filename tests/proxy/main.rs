//! The proxy path: a real gateway process between raw HTTP/2 callers and scripted back ends.

mod commands;
mod connections;
mod ejection;
mod lifecycle;
mod listeners;
mod neighbours;
mod pressure;
mod probes;
mod replicas;
mod retries;
mod routes;
mod support;
mod wire;
