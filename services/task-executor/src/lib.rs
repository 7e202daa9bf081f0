//! Internal to Tidegate: the task executor. It offers no stable Rust API.
//!
//! A `session` with the active resource manager brings assignments and takes results away. `holdings` decides what
//! starts and what to report, and `executor` acts on that: a command goes to a `keeper` process and its `output` to
//! disk, and a call goes to a gateway for `delivery`.

mod account;
mod command;
mod config;
mod counts;
mod delivery;
mod descriptors;
mod environment;
mod executor;
mod frame;
mod holdings;
mod identity;
mod keeper;
mod metrics;
mod output;
mod service;
mod session;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tidegate_proto::handshake::v1::Role;
use tidegate_proto::task_executor::v1::task_executor_service_server::TaskExecutorServiceServer;
use tidegate_rpc::{Class, DataDir, DataDirError, Listener, Node, Running, Server};
use tokio::task::spawn_blocking;

use self::command::Commands;
pub use self::config::Config;
use self::delivery::Gateways;
use self::executor::Executor;
use self::keeper::Cgroups;
pub use self::keeper::{KeeperCommand, run_keeper};
pub use self::output::OutputLimits;
use self::output::Store;
use self::service::Service;
use self::session::Sessions;
pub use crate::account::Account;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// Why an executor cannot start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// Its data directory is locked or unwritable.
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    /// The file that holds its id makes no sense.
    #[error("{} is damaged or from a newer Tidegate; delete it to start as a new executor", .0.display())]
    Identity(PathBuf),
    /// It may not change users.
    #[error("--run-as needs an executor that runs as root, on Linux")]
    NotRoot,
    /// The user of its commands could read other tasks' output.
    #[error("the user of --run-as can enter {}; give it to root, with mode 0700", .0.display())]
    Exposed(PathBuf),
    /// Its tasks' output would have no files to go to.
    #[error(
        "{slots} slots need {needed} open files, and the limit is {limit}; raise it (ulimit -n, or LimitNOFILE under systemd), or give fewer --slots"
    )]
    FileLimit {
        /// The slots that it was given.
        slots: u32,
        /// The descriptors that they need.
        needed: u64,
        /// The process's limit.
        limit: u64,
    },
}

/// Starts an executor, which registers as soon as a resource manager answers.
pub async fn start(config: Config, node: Node, listener: Listener) -> Result<Running, StartError> {
    descriptors::check_limit(config.slots)?;
    let data_dir = DataDir::lock(&config.data_dir)?;
    match &config.run_as {
        Some(_) if !(cfg!(target_os = "linux") && rustix::process::geteuid().is_root()) => {
            return Err(StartError::NotRoot);
        }
        Some(account) if account.can_read(data_dir.path()) => return Err(StartError::Exposed(config.data_dir)),
        _ => {}
    }
    let info = identity::describe(&config, &data_dir, &node)?;
    let unwritable = |cause: io::Error| DataDirError::Unwritable { path: data_dir.path().to_owned(), cause };
    let [output, work, lock] = ["output", "work", "lock"].map(|name| data_dir.path().join(name));
    make_private_directory(&work).and_then(|()| make_private_directory(&output)).map_err(unwritable)?;
    let (limits, wants_cgroups) = (config.output, config.cgroups && config.slots > 0);
    let opening = spawn_blocking(move || {
        let cgroups = wants_cgroups.then(|| Cgroups::claim(&lock)).flatten();
        Ok((Store::open(output, limits)?, cgroups))
    });
    let (store, cgroups) = opening.await.map_err(io::Error::other).flatten().map_err(unwritable)?;
    let (has_cgroups, limits_memory) = (cgroups.is_some(), cgroups.as_ref().is_some_and(Cgroups::limit_memory));
    tracing::info!(
        id = info.executor_id,
        slots = config.slots,
        cgroups = has_cgroups,
        limits_memory,
        "task executor started"
    );

    let commands = Commands::new(&config, config.run_as.as_ref().map_or(work, Account::working_directory), cgroups);
    let executor =
        Arc::new(Executor::new(config.slots, commands, store.clone(), Gateways::new(&node, config.gateways)));
    let sessions = Sessions::new(&node, config.resource_managers, info.clone(), executor.clone());
    metrics::add(&node.metrics, &executor, store.clone(), sessions.registered());
    // Output can still be read while the last results are handed over.
    let serving = node.sibling(node.advertise.clone());
    let server = Server::new(&serving, Role::TaskExecutor, &info.executor_id)
        .ready(sessions.registered())
        .class("/tidegate.task_executor.v1.TaskExecutorService/GetInfo", Class::Control)
        .service(TaskExecutorServiceServer::new(Service {
            info,
            has_cgroups,
            limits_memory,
            executor: executor.clone(),
            store: store.clone(),
            registered: sessions.registered(),
            last_failure: sessions.last_failure(),
        }));

    Ok(Running::spawn(async move {
        let work = async {
            tokio::select! {
                () = sessions.run() => {}
                () = expire(store) => {}
            }
            executor.close().await;
            serving.shutdown.cancel();
        };
        tokio::join!(server.serve(listener), work);
        drop(data_dir);
        Ok(())
    }))
}

/// It also closes a directory that exists, since the one above it may be open.
fn make_private_directory(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    match fs::set_permissions(path, Permissions::from_mode(0o700)) {
        // Another user owns it, and has chosen to share it with us.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        outcome => outcome,
    }
}

async fn expire(store: Store) {
    loop {
        let store = store.clone();
        let _ = spawn_blocking(move || store.expire(SystemTime::now())).await;
        tokio::time::sleep(EXPIRY_INTERVAL).await;
    }
}
