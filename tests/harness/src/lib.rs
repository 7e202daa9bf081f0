//! Starts, signals and watches real Tidegate processes for tests.
