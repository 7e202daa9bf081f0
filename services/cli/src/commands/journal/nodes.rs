//! Shows and changes the members of the journal's cluster.

use anyhow::ensure;
use tidegate_client::Address;
use tidegate_proto::journal::v1::*;

use super::Format;
use crate::connection::Connection;
use crate::output::enum_words;

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// List the journal's nodes
    #[command(after_help = "Example:\n  tidegate journal nodes")]
    Nodes(Format),
    /// Give a vote to a new node, once it has caught up; first start it with --peers naming the others
    #[command(after_help = "Example:\n  tidegate journal add-node journal-4:7401 --replaces journal-2:7401")]
    AddNode {
        /// Its address or id
        node: String,
        /// A node that leaves in the same step
        #[arg(long, value_name = "NODE")]
        replaces: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Take a node out of the cluster
    #[command(after_help = "Example:\n  tidegate journal remove-node journal-2:7401")]
    RemoveNode {
        /// Its address or id
        node: String,
        #[command(flatten)]
        format: Format,
    },
}

pub(super) async fn run(args: Args, connection: &Connection) -> anyhow::Result<()> {
    let mut admin = connection.client()?.journal_admin();
    let format = match args {
        Args::Nodes(format) => format,
        Args::AddNode { node, replaces, format } => {
            // The call itself accepts a node that has gone, so that it can be repeated.
            if let Some(old) = &replaces {
                let address = old.parse::<Address>().map(|address| address.to_string()).ok();
                let nodes = admin.list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
                ensure!(
                    nodes.iter().any(|node| node.node_id == *old || Some(&node.address) == address.as_ref()),
                    "{old:?} is not a member, so nothing was changed; see `tidegate journal nodes`"
                );
            }
            admin.add_node(AddNodeRequest { node, replaces: replaces.unwrap_or_default() }).await?;
            format
        }
        Args::RemoveNode { node, format } => {
            admin.remove_node(RemoveNodeRequest { node }).await?;
            format
        }
    };
    let nodes = admin.list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
    format.table(&["NODE", "ADDRESS", "ROLE", "REACHABLE", "LAG"], &nodes, |node| {
        vec![
            node.node_id.clone(),
            node.address.clone(),
            enum_words(node.role().as_str_name(), "NODE_ROLE_"),
            if node.reachable { "yes" } else { "no" }.into(),
            node.lag_entries.to_string(),
        ]
    })
}
