//! `[backends.NAME]`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use http::uri::{Authority, PathAndQuery};
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::Address;
use tidegate_rpc::version::VersionRange;
use tonic::Code;
use xxhash_rust::xxh64::xxh64;

use crate::durable::DurableConfig;
use crate::error::{Key, Problem};
use crate::names::check_service;
use crate::tls::{BackendTls, CredentialConfig};
use crate::values::{Codes, Delay, EditableName, Glob, MetadataName, MetadataValue, Period, Text, TextOrNumber};

/// Replicas that serve the same API.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BackendConfig {
    /// The replicas, as `host:port` or `unix:PATH`. A host name stands for all its addresses. Required.
    pub addresses: Vec<Text<Address>>,
    /// What it speaks. Default: "grpc".
    pub protocol: Protocol,
    /// The services that it gets, as full names or globs. Default: those in its schema.
    pub services: Option<Vec<Text<Glob>>>,
    /// Gives it the paths that nobody claims. Default: false.
    pub default: bool,
    /// The versions that it speaks, such as 2 or "1-3". Default: 1.
    pub versions: Option<TextOrNumber<VersionRange>>,
    /// How a replica is chosen for each call. Default: "least_loaded".
    pub balance: Balance,
    /// The metadata entry that `balance = "hash"` hashes.
    pub hash_key: Option<Text<MetadataName>>,
    /// The `:authority` of calls to it. Default: the caller's.
    pub authority: Option<Text<Authority>>,
    /// Metadata for every call to it, health checks and reflection included.
    pub set_metadata: BTreeMap<Text<EditableName>, Text<MetadataValue>>,
    /// Calls at once, over all replicas. Default: 16384.
    pub max_calls: u32,
    /// Calls that may wait beyond `max_calls`. Default: 1024.
    pub max_queued: u32,
    /// How long a call may wait for `max_calls` or `max_connections`. Default: "1s".
    pub queue_timeout: Delay,
    /// Connections for calls to each replica. Default: 128.
    pub max_connections: u32,
    /// How long a connection may take to open. Default: "5s".
    pub connect_timeout: Period,
    /// The silence after which a connection with calls is pinged. Default: "5m", the least that stock servers allow.
    pub keepalive_interval: Period,
    /// How long the replica then has to answer. Default: "20s".
    pub keepalive_timeout: Period,
    /// How long a web back end may take to begin its answer, once the request has stopped arriving. Default: "5m".
    pub response_timeout: Period,
    /// How long a web back end's answer or WebSocket may pass no byte. Default: "1h".
    pub idle_timeout: Period,
    /// How often host names are resolved again. A name that no longer exists loses its addresses after three such
    /// periods. Default: "10s".
    pub dns_interval: Period,
    pub schema: SchemaConfig,
    pub health: HealthConfig,
    pub ejection: EjectionConfig,
    pub retry_budget: BudgetConfig,
    pub durable: DurableConfig,
    pub tls: Option<BackendTls>,
    pub credential: Option<CredentialConfig>,
    /// A `--backend` flag made it.
    #[serde(skip)]
    pub is_flag: bool,
}

impl Default for BackendConfig {
    fn default() -> Self {
        Self {
            addresses: Vec::new(),
            protocol: Protocol::Grpc,
            services: None,
            default: false,
            versions: None,
            balance: Balance::LeastLoaded,
            hash_key: None,
            authority: None,
            set_metadata: BTreeMap::new(),
            max_calls: 16_384,
            max_queued: 1024,
            queue_timeout: Delay::seconds(1),
            max_connections: 128,
            connect_timeout: Period::seconds(5),
            keepalive_interval: Period::seconds(300),
            keepalive_timeout: Period::seconds(20),
            response_timeout: Period::seconds(300),
            idle_timeout: Period::seconds(3600),
            dns_interval: Period::seconds(10),
            schema: SchemaConfig::default(),
            health: HealthConfig::default(),
            ejection: EjectionConfig::default(),
            retry_budget: BudgetConfig::default(),
            durable: DurableConfig::default(),
            tls: None,
            credential: None,
            is_flag: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// gRPC, over HTTP/2.
    Grpc,
    /// A web back end, over HTTP/1.1.
    Http,
    /// A web back end, over HTTP/2. Its WebSockets use HTTP/1.1.
    Http2,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    /// The better of two random replicas, by calls in flight and by latency.
    LeastLoaded,
    /// Each replica in turn.
    RoundRobin,
    /// The same replica for the same value of `hash_key`.
    Hash,
}

/// Where the back end's schema comes from. With no file it comes from reflection.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SchemaConfig {
    /// Whether to ask by reflection when no file is given. Default: true.
    pub reflection: bool,
    /// A file that holds a `FileDescriptorSet`.
    pub descriptor_set: Option<PathBuf>,
    /// `.proto` files, or directories of them.
    pub proto_files: Vec<PathBuf>,
    /// Where their imports are found. Default: the directory of each file.
    pub import_paths: Vec<PathBuf>,
    /// How often the schema is fetched or read again. Default: "30s".
    pub interval: Period,
}

impl Default for SchemaConfig {
    fn default() -> Self {
        let interval = Period::seconds(30);
        Self { reflection: true, descriptor_set: None, proto_files: Vec::new(), import_paths: Vec::new(), interval }
    }
}

impl SchemaConfig {
    pub fn is_in_files(&self) -> bool {
        self.descriptor_set.is_some() || !self.proto_files.is_empty()
    }

    pub fn is_by_reflection(&self) -> bool {
        self.reflection && !self.is_in_files()
    }

    /// Makes relative paths start from `directory`.
    pub(crate) fn anchor(&mut self, directory: &Path) {
        for path in self.descriptor_set.iter_mut().chain(&mut self.proto_files).chain(&mut self.import_paths) {
            *path = directory.join(&path);
        }
    }
}

/// Checks of each replica by `grpc.health.v1.Health/Check` or, for a web back end, by a GET of `path`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HealthConfig {
    /// Default: true.
    pub enabled: bool,
    /// The service to ask about. Default: "", the whole server.
    pub service: String,
    /// What a web back end is asked for. Any status below 400 passes. Default: none, so it need only take connections.
    pub path: Option<Text<PathAndQuery>>,
    /// Default: "1s".
    pub interval: Period,
    /// Default: "2s".
    pub timeout: Period,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            service: String::new(),
            path: None,
            interval: Period::seconds(1),
            timeout: Period::seconds(2),
        }
    }
}

/// Rests a replica whose calls keep failing, or go unanswered.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EjectionConfig {
    /// The failures in a row that eject a replica; 0 turns ejection off. Default: 5.
    pub failures: u32,
    /// The codes that count as failures. INTERNAL and UNKNOWN count only when other replicas answer the same method, as
    /// does a call that goes unanswered. Default: UNAVAILABLE, INTERNAL, UNKNOWN and DATA_LOSS.
    pub codes: Codes,
    /// How long the first ejection lasts. Each further one lasts that much longer. Default: "10s".
    pub time: Period,
    /// The longest ejection. Default: "5m".
    pub max_time: Period,
}

impl Default for EjectionConfig {
    fn default() -> Self {
        let codes = Codes::of(&[Code::Unavailable, Code::Internal, Code::Unknown, Code::DataLoss]);
        Self { failures: 5, codes, time: Period::seconds(10), max_time: Period::seconds(300) }
    }
}

/// Bounds the retries and hedges to the back end.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BudgetConfig {
    /// The retries that each call earns. Default: 0.2.
    pub ratio: f64,
    /// The retries that are in hand after a quiet time. Default: 150.
    pub floor: u32,
}

impl Default for BudgetConfig {
    fn default() -> Self {
        Self { ratio: 0.2, floor: 150 }
    }
}

impl BackendConfig {
    /// Checks `tls` and `credential`, and makes their paths start from `directory`. One `https://` address stands for an
    /// empty `tls` table.
    pub(crate) fn settle_security(&mut self, key: &Key, directory: &Path) -> Result<(), Problem> {
        if self.tls.is_none() && self.addresses.iter().any(|address| address.is_tls()) {
            let alike = self.addresses.iter().all(|address| address.is_tls());
            key.require(alike, "addresses", "write https:// before every replica, or before none")?;
            self.tls = Some(BackendTls::default());
        }
        if let Some(tls) = &mut self.tls {
            tls.settle(&key.name("tls"), directory)?;
        }
        if let Some(credential) = &mut self.credential {
            credential.file = directory.join(&credential.file);
        }
        Ok(())
    }

    /// These are stored with durable calls, so the hash must never change.
    pub fn address_hashes(&self) -> impl Iterator<Item = u32> {
        self.addresses.iter().map(|address| xxh64(address.to_string().as_bytes(), 0) as u32)
    }

    pub fn spoken_versions(&self) -> VersionRange {
        self.versions.map_or_else(|| VersionRange::new(1, 1).expect("1 is a version"), |versions| versions.0)
    }

    pub(crate) fn shares_a_version(&self, other: &Self) -> bool {
        self.spoken_versions().choose(Some(other.spoken_versions())).is_some()
    }

    pub fn check(&self, key: &Key) -> Result<(), Problem> {
        key.require(!self.addresses.is_empty(), "addresses", "a back end needs a replica; add [\"host:port\"]")?;
        for (index, address) in self.addresses.iter().enumerate() {
            if matches!(address.0, Address::InProcess(_) | Address::Tcp { port: 0, .. }) {
                let message = format!("{} cannot be called; write host:port or unix:PATH", address.0);
                return Err(key.name("addresses").index(index).problem(message));
            }
        }
        for (index, service) in self.services.iter().flatten().enumerate() {
            check_service(service).map_err(|message| key.name("services").index(index).problem(message))?;
        }
        let hashes = self.balance == Balance::Hash;
        key.require(!hashes || self.hash_key.is_some(), "balance", "add hash_key, the metadata entry to hash")?;
        key.require(hashes || self.hash_key.is_none(), "hash_key", "this has no effect; add balance = \"hash\"")?;
        key.require(self.max_calls > 0, "max_calls", "no call could pass; write 1 or more")?;
        key.require(self.max_connections > 0, "max_connections", "no call could pass; write 1 or more")?;
        let ratio = (0.0..=4.0).contains(&self.retry_budget.ratio);
        key.name("retry_budget").require(ratio, "ratio", "write a number from 0 to 4, such as 0.2")?;
        self.durable.check(&key.name("durable"))?;

        let (schema, key) = (&self.schema, key.name("schema"));
        let compiled = !schema.proto_files.is_empty();
        key.require(!compiled || schema.descriptor_set.is_none(), "proto_files", "give these or descriptor_set")?;
        key.require(compiled || schema.import_paths.is_empty(), "import_paths", "this has no effect; add proto_files")
    }
}
