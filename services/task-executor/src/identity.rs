//! Who an executor is.

use std::{fs, io};

use tidegate_proto::task_executor::v1::{Capacity, ExecutorInfo};
use tidegate_rpc::{DataDir, DataDirError, Node, random_id};

use crate::holdings::MAX_CALLS;
use crate::{Config, StartError};

const FILE: &str = "executor-id";
/// The number is the version of the data directory's layout.
const PREFIX: &str = "tidegate-executor 1 ";
/// Short enough to type.
const ID_DIGITS: usize = 12;

pub(crate) fn describe(config: &Config, data_dir: &DataDir, node: &Node) -> Result<ExecutorInfo, StartError> {
    Ok(ExecutorInfo {
        executor_id: stored_or_new(data_dir)?,
        incarnation: random_id(),
        address: node.advertise.to_string(),
        capacity: Some(Capacity {
            slots: config.slots,
            calls: if config.gateways.is_empty() { 0 } else { MAX_CALLS },
            cpu_millis: config.cpu_millis,
            memory_bytes: config.memory_bytes,
            resources: config.resources.clone(),
        }),
        labels: config.labels.clone(),
        release: env!("CARGO_PKG_VERSION").to_owned(),
    })
}

fn stored_or_new(data_dir: &DataDir) -> Result<String, StartError> {
    let path = data_dir.path().join(FILE);
    match fs::read(&path) {
        Ok(text) => String::from_utf8_lossy(&text)
            .trim_end()
            .strip_prefix(PREFIX)
            .filter(|id| id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .map(str::to_owned)
            .ok_or(StartError::Identity(path)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let id = random_id()[..ID_DIGITS].to_owned();
            data_dir.write(FILE, format!("{PREFIX}{id}\n").as_bytes())?;
            Ok(id)
        }
        Err(cause) => Err(DataDirError::Unwritable { path, cause }.into()),
    }
}
