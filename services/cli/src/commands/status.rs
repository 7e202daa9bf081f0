//! `tidegate status`: an overview of a gateway and of the cluster behind it.

use std::collections::BTreeMap;
use std::io::{self, Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use serde_json::value::{RawValue, to_raw_value};
use tidegate_client::Client;
use tidegate_proto::gateway::v1::gateway_service_client::GatewayServiceClient;
use tidegate_proto::gateway::v1::{Backend, GetStatusRequest, GetStatusResponse, Route, gateway_service_server};
use tidegate_proto::journal::v1::journal_admin_service_client::JournalAdminServiceClient;
use tidegate_proto::journal::v1::{ListNodesRequest, ListNodesResponse, NodeRole, journal_admin_service_server};
use tidegate_proto::resource_manager::v1::resource_manager_service_client::ResourceManagerServiceClient;
use tidegate_proto::resource_manager::v1::{
    GetClusterRequest, GetClusterResponse, Quota, resource_manager_service_server,
};
use tidegate_rpc::MAX_MESSAGE_BYTES;
use tonic::Status;

use super::tasks::words;
use crate::connection::Connection;
use crate::output::{self, enum_words, printable};

/// An overview is wanted most when something hangs.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate status --endpoint 127.0.0.1:7400")]
pub(crate) struct Args {
    /// Print one JSON object, with `gateway`, and with `journal` and `cluster` if there are any
    #[arg(long)]
    json: bool,
}

/// `None` for a role that the gateway has not been given.
type Part<T> = Option<Result<T, Status>>;

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let client = connection.client()?;
    let channel = |service| client.channel(service).timeout(PATIENCE);
    let gateway = of_gateway(&client).await?;
    let journal = async {
        gateway.journal_addresses.first()?;
        let mut journal = JournalAdminServiceClient::new(channel(journal_admin_service_server::SERVICE_NAME));
        Some(journal.list_nodes(ListNodesRequest {}).await.map(tonic::Response::into_inner))
    };
    let cluster = async {
        gateway.resource_manager_addresses.first()?;
        let mut manager = ResourceManagerServiceClient::new(channel(resource_manager_service_server::SERVICE_NAME));
        Some(manager.get_cluster(GetClusterRequest {}).await.map(tonic::Response::into_inner))
    };
    let (journal, cluster) = tokio::join!(journal, cluster);

    if args.json {
        let mut all = BTreeMap::from([("gateway".to_owned(), output::to_json(&gateway)?)]);
        add_json(&mut all, "journal", journal)?;
        add_json(&mut all, "cluster", cluster)?;
        writeln!(stdout(), "{}", serde_json::to_string(&all)?)?;
    } else {
        print_gateway(&gateway)?;
        print_part("Journal", journal, describe_journal)?;
        print_part("Tasks", cluster.clone(), describe_cluster)?;
        if let Some(Ok(cluster)) = cluster {
            print_storage(&cluster)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn of_gateway(client: &Client) -> Result<GetStatusResponse, Status> {
    let channel = client.channel(gateway_service_server::SERVICE_NAME).timeout(PATIENCE);
    let mut gateway = GatewayServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(gateway.get_status(GetStatusRequest {}).await?.into_inner())
}

fn add_json(all: &mut BTreeMap<String, Box<RawValue>>, name: &str, part: Part<impl prost::Name>) -> anyhow::Result<()> {
    match part {
        Some(Ok(message)) => all.insert(name.to_owned(), output::to_json(&message)?),
        Some(Err(status)) => all.insert(format!("{name}Error"), to_raw_value(status.message())?),
        None => None,
    };
    Ok(())
}

fn print_gateway(gateway: &GetStatusResponse) -> io::Result<()> {
    let listeners: Vec<_> = gateway.listeners.iter().map(|listener| listener.address.as_str()).collect();
    line(format!("Gateway {} of cluster {}, on {}", gateway.release, gateway.cluster_name, listeners.join(", ")))?;
    if !gateway.console_note.is_empty() {
        line(gateway.console_note.clone())?;
    }
    if !gateway.config_file.is_empty() {
        line(format!("Configuration {} from {}", gateway.config_generation, gateway.config_file))?;
    }
    line(String::new())?;
    if gateway.backends.is_empty() {
        line("No back ends; add one with --backend".to_owned())?;
    } else {
        output::table(
            &["BACK END", "REPLICA", "HEALTH", "CALLS", "DETAIL"],
            gateway.backends.iter().flat_map(replicas),
        )?;
        line(String::new())?;
        output::table(&["BACK END", "SCHEMA", "VERSIONS", "SERVICE"], gateway.backends.iter().flat_map(services))?;
    }
    if !gateway.routes.is_empty() {
        line(String::new())?;
        let unmatched = gateway.guarded.then(|| ["(any other call)", "", "", "closed"].map(str::to_owned).to_vec());
        output::table(&["ROUTE", "WHEN", "TO", "GUARD"], gateway.routes.iter().map(route).chain(unmatched))?;
    }
    let refused = Some(&gateway.config_error).filter(|error| !error.is_empty());
    let refused = refused.map(|error| format!("the configuration file was refused: {error}"));
    print_problems(refused.iter().chain(&gateway.problems))
}

fn print_problems<'a>(mut problems: impl Iterator<Item = &'a String>) -> io::Result<()> {
    problems.try_for_each(|problem| writeln!(stdout(), "\nProblem: {}", printable(problem)))
}

fn print_storage(cluster: &GetClusterResponse) -> io::Result<()> {
    let show =
        |backend: &str, name: &str| match cluster.quotas.iter().find(|it| it.backend == backend && it.name == name) {
            Some(Quota { used, limit, .. }) if name == "pending" => format!("{used} of {limit}"),
            Some(Quota { used, limit, .. }) => format!("{} of {}", ByteSize(*used), ByteSize(*limit)),
            None => String::new(),
        };
    if !cluster.quotas.is_empty() {
        writeln!(stdout(), "\nKept: {} jobs and calls, in {}", cluster.jobs, show("", "disk"))?;
    }
    let backends = cluster.quotas.iter().filter(|quota| quota.name == "stored_size").map(|quota| &quota.backend);
    let row = |backend: &String| {
        let quotas = ["pending", "pending_size", "stored_size"].map(|name| show(backend, name));
        let backlog = cluster.backlogs.iter().find(|backlog| backlog.backend == *backend);
        let oldest = backlog.and_then(|backlog| backlog.oldest_due?.try_into().ok()).map(words::duration);
        let failed = cluster.failed_calls.get(backend).copied().unwrap_or(0).to_string();
        [backend.clone()].into_iter().chain(quotas).chain([oldest.unwrap_or_default(), failed]).collect()
    };
    let rows: Vec<Vec<String>> = backends.map(row).collect();
    if !rows.is_empty() {
        line(String::new())?;
        output::table(&["DURABLE CALLS TO", "PENDING", "PENDING SIZE", "STORED", "OLDEST DUE", "FAILED"], rows)?;
    }
    cluster.pauses.iter().try_for_each(|pause| line(super::call::describe_pause(pause)))?;
    print_problems(cluster.problems.iter())
}

fn replicas(backend: &Backend) -> Vec<Vec<String>> {
    if backend.replicas.is_empty() {
        return vec![vec![backend.name.clone(), backend.addresses.join(","), "unresolved".to_owned()]];
    }
    let rows = backend.replicas.iter().map(|replica| {
        let health = enum_words(replica.state().as_str_name(), "REPLICA_STATE_");
        vec![backend.name.clone(), replica.address.clone(), health, replica.calls.to_string(), replica.detail.clone()]
    });
    rows.collect()
}

fn services(backend: &Backend) -> Vec<Vec<String>> {
    let mut services = backend.services.clone();
    if backend.fallback {
        services.push("(every unclaimed path)".to_owned());
    } else if backend.web {
        services.push("(web pages, by its routes)".to_owned());
    } else if services.is_empty() {
        services.push("(none)".to_owned());
    }
    let source = enum_words(backend.schema_source().as_str_name(), "SCHEMA_SOURCE_");
    let row = |service| vec![backend.name.clone(), source.clone(), backend.versions.clone(), service];
    services.into_iter().map(row).collect()
}

fn route(route: &Route) -> Vec<String> {
    let authority = (route.authority != "*").then(|| format!("authority {}", route.authority));
    let when: Vec<_> = authority.into_iter().chain(route.metadata_names.iter().cloned()).collect();
    let mut to: Vec<_> = match route.backends.len() {
        0 => vec!["(the service's back end)".to_owned()],
        1 => route.backends.keys().cloned().collect(),
        _ => route.backends.iter().map(|(name, weight)| format!("{name} ({weight})")).collect(),
    };
    to.extend((!route.mirror.is_empty()).then(|| format!("mirror {}", route.mirror)));
    let pattern =
        if route.path.is_empty() { format!("{}/{}", route.service, route.method) } else { route.path.clone() };
    vec![pattern, when.join(", "), to.join(", "), route.guard.clone()]
}

fn print_part<T>(title: &str, part: Part<T>, describe: fn(T) -> String) -> io::Result<()> {
    let Some(part) = part else { return Ok(()) };
    let text = part.map_or_else(|status| format!("unavailable: {}", status.message()), describe);
    writeln!(stdout(), "\n{title}: {}", printable(&text))
}

fn describe_journal(journal: ListNodesResponse) -> String {
    let reachable = journal.nodes.iter().filter(|node| node.reachable).count();
    let leader = journal.nodes.iter().find(|node| node.role() == NodeRole::Leader);
    let leader = leader.map_or("no leader".to_owned(), |node| format!("led by {}", node.address));
    format!("{reachable} of {} nodes reachable, {leader}", journal.nodes.len())
}

fn describe_cluster(cluster: GetClusterResponse) -> String {
    let GetClusterResponse { executors, slots, used_slots, active_manager, .. } = cluster;
    let tasks = cluster.tasks.unwrap_or_default();
    format!(
        "{} running, {} waiting; {used_slots} of {slots} slots in use; executors: {executors}; managed by {active_manager}",
        tasks.running, tasks.waiting
    )
}

fn line(text: String) -> io::Result<()> {
    writeln!(stdout(), "{}", printable(&text))
}
