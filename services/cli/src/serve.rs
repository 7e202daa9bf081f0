//! `tidegate serve ROLE`: one role in this process.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::{Address, Listener, Node};

use crate::process::Process;
use crate::supervisor::Supervisor;
use crate::{secret_files, token};

#[derive(clap::Subcommand)]
pub(crate) enum Role {
    /// Route calls to back ends, and to the other roles
    Gateway(Serve<crate::roles::gateway::Args>),
    /// Keep journals, alone or as one node of a cluster
    Journal(Serve<crate::roles::journal::Args>),
    /// Accept jobs and place their tasks, as the active manager or a standby
    ResourceManager(Serve<crate::roles::resource_manager::Args>),
    /// Run tasks, and deliver durable calls
    TaskExecutor(Serve<crate::roles::task_executor::Args>),
}

impl Role {
    fn process(&self) -> &Process {
        match self {
            Self::Gateway(serve) => &serve.process,
            Self::Journal(serve) => &serve.process,
            Self::ResourceManager(serve) => &serve.process,
            Self::TaskExecutor(serve) => &serve.process,
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Serve<R: clap::Args> {
    #[command(flatten)]
    role: R,
    /// The address at which other roles reach this one [default: --listen, with the host's name for 0.0.0.0]
    #[arg(long, env = "TIDEGATE_ADVERTISE", value_name = "ADDRESS")]
    advertise: Option<Address>,
    #[command(flatten)]
    process: Process,
}

impl<R: clap::Args> Serve<R> {
    fn listen(&self) -> &Address {
        self.process.listen.as_ref().unwrap_or(&self.process.default_listen)
    }

    fn node(&self, listening: &Address, tokens: Option<Tokens>) -> anyhow::Result<Node> {
        let advertise = match (&self.advertise, listening) {
            (Some(advertise), _) => advertise.clone(),
            (None, Address::Tcp { port, .. }) if listening.is_wildcard() => {
                let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
                format!("{host}:{port}").parse().context("the host's name cannot be advertised; give --advertise")?
            }
            (None, _) => listening.clone(),
        };
        ensure!(
            !advertise.is_wildcard(),
            "other roles cannot call {advertise}; give --advertise a name or an IP address"
        );
        let node = self.process.tls.secure(Node::new(&self.process.cluster, advertise, tokens))?;
        self.process.traces.start(node, &self.process.tls)
    }

    /// Takes the port, for a role that always needs a token.
    async fn bind(&self) -> anyhow::Result<(Node, Listener)> {
        let tokens = required_tokens()?;
        let listener = Listener::bind(self.listen()).await?;
        let node = self.node(listener.address(), Some(tokens))?;
        ensure!(node.acceptor.is_some() || !self.listen().is_tls(), "https:// needs a certificate; give --tls-cert");
        tracing::info!(address = %listener.address(), advertise = %node.advertise, cluster = node.cluster, "listening");
        Ok((node, listener))
    }
}

fn required_tokens() -> anyhow::Result<Tokens> {
    token::accepted(token::from_environment()?.context(
        "this role needs a token, since its API stores data or runs code; set TIDEGATE_TOKEN to the same secret on every role",
    )?)
}

pub(crate) async fn run(role: Role) -> anyhow::Result<ExitCode> {
    role.process().logs.start()?;
    let mut supervisor = Supervisor::new()?;
    let started = start(role, &mut supervisor).await;
    supervisor.run(started).await
}

async fn start(role: Role, supervisor: &mut Supervisor) -> anyhow::Result<()> {
    match role {
        Role::Gateway(serve) => {
            let tokens = if serve.role.has_cluster() {
                Some(required_tokens()?)
            } else {
                token::from_environment()?.map(token::accepted).transpose()?
            };
            let node = serve.node(serve.listen(), tokens)?;
            crate::roles::gateway::start(serve.role.config(&serve.process), &node, supervisor).await?;
        }
        Role::Journal(serve) => {
            let (node, listener) = serve.bind().await?;
            let running = tidegate_journal::start(serve.role.config(), node.clone(), listener).await?;
            supervisor.add("journal", &node, running);
        }
        Role::ResourceManager(serve) => {
            let (node, listener) = serve.bind().await?;
            let (_, running) = tidegate_resource_manager::start(serve.role.config(), node.clone(), listener).await?;
            supervisor.add("resource-manager", &node, running);
        }
        Role::TaskExecutor(serve) => {
            let config = serve.role.config()?;
            secret_files::check(config.run_as.as_ref(), &serve.process.tls, &[])?;
            let (node, listener) = serve.bind().await?;
            supervisor.add(
                "task-executor",
                &node,
                tidegate_task_executor::start(config, node.clone(), listener).await?,
            );
        }
    }
    Ok(())
}
