//! Starts, signals and watches real Tidegate processes for tests.
//!
//! ```text
//! let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
//! let up = site.up(&["--slots", "2"]).await;
//! let output = site.run(&up, &["run", "--", "echo", "hi"]).await;
//! ```

mod balancer;
pub mod layers;
mod process;
pub mod raw;
mod relay;
mod setting;
mod site;
mod wait;

pub use balancer::CallBalancer;
pub use process::Process;
pub use relay::Relay;
pub use rustix::process::Signal;
pub use setting::setting;
pub use site::{Cluster, Site, TOKEN};
pub use wait::{PATIENCE, eventually, within_patience};
