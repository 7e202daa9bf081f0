//! Internal to Tidegate: the tower stack and transport that every role shares.
