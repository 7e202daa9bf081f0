//! What callers see: the gRPC services and the segments' URLs.

mod admin;
mod check;
mod range;
mod reads;
pub(crate) mod segment_page;
mod services;
mod writes;

use std::sync::Arc;

pub(crate) use self::admin::AdminService;
pub(crate) use self::services::leader_only_methods;
use crate::cluster::Cluster;
use crate::state::Owner;

/// The journals of one owner. It serves JournalService for users and SystemJournalService for the roles.
#[derive(Clone)]
pub(crate) struct Journals {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) owner: Owner,
}
