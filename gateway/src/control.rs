//! The one task that changes a gateway: it applies the configuration, publishes what is learnt, and drains.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gateway_proxy::limits::Limits;
use gateway_proxy::routing::{Snapshot, key_space_changes};
use gateway_proxy::settings::Settings;
use gateway_proxy::upstream::{Environment, Resolver, Supervised};
use gateway_spec::{ConfigError, Version};
use gateway_transcode::Transcoder;
use gateway_transcode::schema::{DISCOVERY_WAIT, Schema};
use gateway_transport::workers::{Workers, off_the_runtime};
use tidegate_rpc::{Address, ListenError, Node, Running};
use tokio::sync::Notify;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::builtin::Builtin;
use crate::dispatch::Dispatcher;
use crate::flags::Config;
use crate::listeners::Listeners;
use crate::metrics::report_to_metrics;
use crate::observe::AccessLogError;
use crate::state::State;
use crate::{compile, durable, history};

/// The file's content is compared, since watchers miss a swapped symbolic link.
const FILE_POLL: Duration = Duration::from_millis(500);
/// Secret files are replaced with no reload, and a new one may have a wider mode.
const SECRETS_POLL: Duration = Duration::from_secs(5);
/// Gathers what many back ends report at once into one new snapshot.
const PUBLISH_PAUSE: Duration = Duration::from_millis(5);

/// Why the gateway cannot start, or cannot take a new configuration.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The configuration is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// An address cannot be listened on.
    #[error(transparent)]
    Listen(#[from] ListenError),
    /// The access log cannot be opened.
    #[error(transparent)]
    AccessLog(#[from] AccessLogError),
    /// The system refused a thread.
    #[error("cannot start the gateway's threads: {0}; give a lower --threads")]
    Threads(io::Error),
}

/// Controls a running gateway.
pub struct Handle {
    state: Arc<State>,
    reload: Arc<Notify>,
}

impl Handle {
    /// The addresses listened on, with the ports that were taken for port 0.
    pub fn addresses(&self) -> Vec<Address> {
        self.state.report.lock().listeners.iter().map(|listener| listener.address.clone()).collect()
    }

    /// Where the console is, or how to get one, if web back ends' pages have taken its place.
    pub fn console_note(&self) -> Option<String> {
        self.state.console_note(&self.state.report.lock().listeners)
    }

    /// Reads the configuration again, soon. A bad one is logged and reported, and the old one stays in force.
    pub fn reload(&self) {
        self.reload.notify_one();
    }
}

pub(crate) struct Control {
    state: Arc<State>,
    listeners: Listeners,
    backends: BTreeMap<String, Supervised>,
    own_schema: Arc<Schema>,
    started: Instant,
    /// The text of the file that is in force.
    in_force: String,
    /// The file as it was last tried, and as it was last seen. An error stands for a file that cannot be read.
    tried: Result<String, String>,
    seen: Result<String, String>,
    logged_problems: BTreeSet<String>,
    logged_closed: BTreeSet<String>,
}

impl Control {
    pub(crate) async fn start(
        flags: Config,
        node: Node,
        workers: Workers,
        resolver: Resolver,
    ) -> Result<(Handle, Running), StartError> {
        let text = read(&flags).await?;
        let settings = compile(text.clone(), &flags, None).await?;
        let environment = Arc::new(Environment {
            limits: Limits::default(),
            workers: workers.count(),
            resolver,
            learnt: Arc::default(),
        });
        // No call sees this snapshot: listeners accept only once `apply` has replaced it.
        let snapshot = Snapshot::new(settings.clone(), Vec::new(), true, workers.count());
        let state = Arc::new(State::new(node, flags, environment, snapshot));
        report_to_metrics(&state);

        let builtin = Builtin::new(&state);
        let mut control = Self {
            own_schema: builtin.schema(),
            listeners: Listeners::new(
                Arc::new(Dispatcher::new(state.clone(), builtin)),
                workers,
                state.draining.clone(),
                state.node.acceptor.clone(),
            ),
            state: state.clone(),
            backends: BTreeMap::new(),
            started: Instant::now(),
            in_force: text.clone(),
            tried: Ok(text.clone()),
            seen: Ok(text),
            logged_problems: BTreeSet::new(),
            logged_closed: BTreeSet::new(),
        };
        control.apply(settings).await?;
        control.listeners.serve_in_process(state.node.peers.listen("gateway"));

        let reload = Arc::new(Notify::new());
        let handle = Handle { state, reload: reload.clone() };
        let running = Running::spawn(async move {
            control.run(&reload).await;
            Ok(())
        });
        Ok((handle, running))
    }

    async fn run(mut self, reload: &Notify) {
        let state = self.state.clone();
        let stop = async {
            state.node.shutdown.cancelled().await;
            let delay = state.snapshot.load().settings.spec.shutdown.delay.get();
            sleep(delay).await;
        };
        let mut stop = std::pin::pin!(stop);
        let _upkeep = AbortOnDropHandle::new(tokio::spawn(durable::keep_up(state.clone())));
        let _schedules = AbortOnDropHandle::new(tokio::spawn(durable::run_schedules(state.clone())));
        let _history = AbortOnDropHandle::new(tokio::spawn(keep_history(state.clone())));
        let mut polls = interval_at(Instant::now() + FILE_POLL, FILE_POLL);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut secret_polls = interval_at(Instant::now() + SECRETS_POLL, SECRETS_POLL);
        secret_polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = &mut stop => break,
                () = state.environment.learnt.notified() => {
                    self.publish(state.snapshot.load().settings.clone());
                    sleep(PUBLISH_PAUSE).await;
                }
                () = reload.notified() => self.reload(true).await,
                _ = polls.tick(), if state.flags.file.is_some() => self.reload(false).await,
                _ = secret_polls.tick(), if state.flags.secret_file_check.is_some() => self.recheck_secrets().await,
            }
        }
        let grace = state.snapshot.load().settings.spec.shutdown.grace.get();
        self.listeners.drain(grace).await;
        state.observer.close().await;
    }

    /// Unless it was `asked` for, it acts only on content that is new and has stopped changing, because an editor may
    /// be halfway through writing it.
    async fn reload(&mut self, asked: bool) {
        let text = read(&self.state.flags).await;
        let content = text.as_ref().map(String::clone).map_err(ToString::to_string);
        let steady = std::mem::replace(&mut self.seen, content.clone()) == content;
        if !asked && (!steady || content == self.tried) {
            return;
        }
        self.tried = content;
        let applied = async { self.replace(text?, asked).await };
        match applied.await {
            Ok(()) => tracing::info!(generation = self.state.report.lock().generation, "reloaded the configuration"),
            Err(error) => {
                tracing::error!("refused the configuration, and kept the old one: {error}");
                self.state.report.lock().error = Some(error.to_string());
            }
        }
    }

    async fn recheck_secrets(&self) {
        let Config { secret_file_check: Some(check), file: Some(file), .. } = self.state.flags.clone() else { return };
        let text = self.in_force.clone();
        let exposed = off_the_runtime(move || check.recheck(&text, &file)).await;
        let before = std::mem::replace(&mut self.state.report.lock().exposed_secret, exposed.clone());
        if let Some(problem) = exposed.filter(|problem| before.as_ref() != Some(problem)) {
            tracing::error!("{problem}");
        }
    }

    /// Puts a new `text` of the file in force, unless it is wrong or looks like an accident.
    async fn replace(&mut self, text: String, asked: bool) -> Result<(), StartError> {
        let previous = self.state.snapshot.load().settings.clone();
        let settings = compile(text.clone(), &self.state.flags, Some(previous.clone())).await?;
        let (old, new) =
            (Version { text: &self.in_force, spec: &previous.spec }, Version { text: &text, spec: &settings.spec });
        gateway_spec::check_reload(self.state.flags.file.as_deref(), old, new, asked)?;
        self.apply(settings.clone()).await?;
        if previous.spec.is_guarded() && !settings.spec.is_guarded() {
            tracing::warn!("no route has a guard any more, so anyone may call every back end");
        }
        if self.state.intake.is_some() {
            for warning in key_space_changes(&previous.spec.routes, &settings.spec.routes) {
                tracing::warn!("{warning}");
            }
        }
        // With nothing changed, fresh schemas are all that a reload can be for.
        if text == self.in_force {
            self.backends.values().for_each(Supervised::refresh_schema);
        }
        self.in_force = text;
        Ok(())
    }

    /// Puts `settings` in force, or changes nothing.
    async fn apply(&mut self, settings: Arc<Settings>) -> Result<(), StartError> {
        let bound = self.listeners.bind(&settings).await?;
        let state = self.state.clone();
        // The last step that can fail.
        state.observer.configure(&settings.spec.observability).await?;
        state.observer.taps.keep_secret(settings.spec.secret_metadata());
        state.environment.limits.set(settings.spec.limits);
        self.backends.retain(|name, _| settings.backends.contains_key(name));
        for (name, config) in &settings.backends {
            let new = || Supervised::new(name, config, state.environment.clone());
            self.backends
                .entry(name.clone())
                .or_insert_with(new)
                .configure(config, settings.schemas.get(name).cloned());
        }
        let transcoder =
            Transcoder::new(&settings.spec.http, state.schemas.clone(), state.environment.limits.buffered.clone());
        state.transcoder.store(Arc::new(transcoder.with_body_timeout(settings.spec.limits.body_timeout.get())));
        self.publish(settings.clone());

        let listeners = self.listeners.commit(&settings, bound);
        state.console_note(&listeners).inspect(|note| tracing::info!("{note}"));
        let mut report = state.report.lock();
        (report.generation, report.error, report.listeners) = (report.generation + 1, None, listeners);
        Ok(())
    }

    fn publish(&mut self, settings: Arc<Settings>) {
        let backends = self.backends.values().map(|supervised| supervised.backend.clone()).collect();
        let snapshot =
            Snapshot::new(settings, backends, self.started.elapsed() < DISCOVERY_WAIT, self.state.environment.workers);
        let (publication, mut problems) =
            (snapshot.publication(self.own_schema.clone()), BTreeSet::from_iter(snapshot.problems()));
        self.state.snapshot.store(Arc::new(snapshot));
        self.state.snapshot_changed.notify_waiters();
        for service in publication.closed.difference(&self.logged_closed) {
            tracing::info!(service, "no route lets anyone call this service; one with `auth` or `open = true` would");
        }
        self.logged_closed.clone_from(&publication.closed);
        self.state.schemas.publish(publication);
        problems.extend(self.state.schemas.current().problems());
        problems.difference(&self.logged_problems).for_each(|problem| tracing::warn!("{problem}"));
        self.logged_problems = problems;
    }
}

async fn keep_history(state: Arc<State>) {
    loop {
        sleep(history::STEP).await;
        state.history.lock().record(&state.snapshot.load_full(), &state.observer);
    }
}

async fn read(flags: &Config) -> Result<String, ConfigError> {
    let Some(file) = flags.file.clone() else { return Ok(String::new()) };
    off_the_runtime(move || gateway_spec::read(&file)).await
}

async fn compile(text: String, flags: &Config, previous: Option<Arc<Settings>>) -> Result<Arc<Settings>, ConfigError> {
    let flags = flags.clone();
    off_the_runtime(move || compile::load(&text, &flags, previous.as_deref()).map(Arc::new)).await
}
