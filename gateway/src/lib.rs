//! Internal to Tidegate: the gateway.
