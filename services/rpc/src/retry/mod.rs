//! What every retry shares: the one rule for a call that never ran, and the one backoff.
//!
//! The retry layers are `client::retry`, between roles, and the gateway's `upstream::retry`. [`persist`] takes the place
//! of the first where a call must outlast an outage.

mod backoff;
mod persist;
mod unsent;

pub use self::backoff::Backoff;
pub use self::persist::persist;
pub use self::unsent::{is_refusal, mark_unsent, never_ran};
