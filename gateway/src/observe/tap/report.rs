//! Turns a recording into what a tap's user sees.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use gateway_proxy::upstream::{Backend, Description, Replica};
use gateway_transcode::compression::Unreadable;
use gateway_transcode::redacted::{self, Redacted};
use gateway_transcode::schema::{Method, Schema, Secrets};
use gateway_transport::Link;
use gateway_transport::envelope::Envelope;
use parking_lot::Mutex;
use prost::Message as _;
use prost_reflect::MessageDescriptor;
use tidegate_proto::gateway::v1::{TappedCall, TappedMessage};

use super::MAX_MESSAGE_BYTES;
use super::recording::{Message, Recording, Side};

/// The contents in one response, which clients' usual limit of 4 MiB must hold.
const MAX_CONTENT_BYTES: usize = 2 << 20;
/// Without one, nobody can tell which of its bytes are secret.
const NO_SCHEMA: &str = "its method has no schema";
const MAX_UNKNOWN_TYPES: usize = 16;

/// By each back end's name, the types in its replies that it could be asked for, so that later ones are shown.
pub(super) type UnknownTypes = BTreeMap<String, (Arc<Backend>, BTreeSet<String>)>;

pub(crate) struct Report {
    call: TappedCall,
    messages: Vec<Message>,
    backend: Option<Arc<Backend>>,
    replica: Option<(Arc<Replica>, Link)>,
    methods: [Option<Arc<Method>>; 2],
    _room: Arc<Mutex<Recording>>,
}

impl Report {
    pub(super) fn take(recording: &mut Recording, shared: Arc<Mutex<Recording>>) -> Self {
        let replica = recording.progress.replica();
        let call = TappedCall {
            backend: recording.backend.as_ref().map(|it| it.name().to_owned()).unwrap_or_default(),
            replica: replica.as_ref().map(|(it, _)| it.address.to_string()).unwrap_or_default(),
            metadata: take(&mut recording.call.metadata),
            dropped_messages: take(&mut recording.call.dropped_messages),
            ..recording.call.clone()
        };
        Self {
            call,
            messages: take(&mut recording.messages),
            backend: recording.backend.clone(),
            replica,
            methods: recording.methods.clone(),
            _room: shared,
        }
    }

    /// About how much there is to decode.
    pub(crate) fn weight(&self) -> usize {
        self.messages.iter().map(|it| if it.piece.flags == 0 { it.piece.size } else { MAX_MESSAGE_BYTES }).sum()
    }

    pub(super) fn backend(&self) -> Option<&Arc<Backend>> {
        self.backend.as_ref()
    }

    pub(super) fn replica(&self) -> Option<&Arc<Replica>> {
        self.replica.as_ref().map(|(replica, _)| replica)
    }

    /// That of the process that it went to, since another may have a secret field under another number, or not mark it.
    pub(super) async fn schema(&self) -> Result<Arc<Schema>, &'static str> {
        let backend = self.backend.as_ref().ok_or(NO_SCHEMA)?;
        let Some((replica, link)) = &self.replica else { return backend.schema().ok_or(NO_SCHEMA) };
        match backend.describe(replica, link).await {
            Description::Known(_) if replica.dispute(Some(&self.call.method)).is_some() => {
                Err("its replica's schema is in doubt")
            }
            Description::Known(schema) => Ok(schema),
            Description::None | Description::Withheld(_) => Err(NO_SCHEMA),
            Description::Pending(_) => Err("its replica has not said which fields are secret"),
        }
    }

    /// It hides the `others` that are secret, too.
    pub(super) fn decode(
        self,
        schema: Result<Arc<Schema>, &str>,
        others: &[Secrets],
        unknown: &mut UnknownTypes,
    ) -> TappedCall {
        let mut written = 0;
        let decode = |message: Message| {
            let (is_reply, size) = (message.side == Side::Reply, message.piece.size as u32);
            let mut shown =
                TappedMessage { is_reply, size, offset: message.offset.try_into().ok(), ..Default::default() };
            let types = schema.as_ref().map_err(|why| *why).and_then(|schema| {
                let method = self.methods[message.side as usize].as_ref().or(schema.method(&self.call.method));
                method.and_then(|method| method.types.as_ref().ok()).ok_or(NO_SCHEMA)
            });
            let content = match types {
                _ if written > MAX_CONTENT_BYTES => Err("its call has shown enough at once".to_owned()),
                Ok(types) => content(message, if is_reply { &types.output } else { &types.input }, others),
                Err(why) => Err(why.to_owned()),
            };
            match content {
                Ok(Redacted { value, unknown_type }) => {
                    written += value.encoded_len();
                    shown.content = Some(value);
                    // A caller chooses the names in a request, and must not make the gateway ask for them.
                    if let Some((name, backend)) = unknown_type.filter(|_| is_reply).zip(self.backend.as_ref()) {
                        let new = || (backend.clone(), BTreeSet::new());
                        let (_, names) = unknown.entry(backend.name().to_owned()).or_insert_with(new);
                        names.extend((names.len() < MAX_UNKNOWN_TYPES).then_some(name));
                    }
                }
                Err(why) => shown.not_shown = why,
            }
            shown
        };
        TappedCall { messages: self.messages.into_iter().map(decode).collect(), ..self.call }
    }
}

fn content(message: Message, descriptor: &MessageDescriptor, others: &[Secrets]) -> Result<Redacted, String> {
    let too_large = || format!("it is over {} KiB", MAX_MESSAGE_BYTES >> 10);
    let (bytes, _share) = message.piece.kept.ok_or_else(too_large)?;
    let envelope = Envelope { flags: message.piece.flags, payload: bytes.into() };
    match message.encoding.open_blocking(envelope, MAX_MESSAGE_BYTES) {
        Ok(plain) => redacted::value(descriptor, plain, others),
        Err(Unreadable::TooLarge) => Err(format!("{} once uncompressed", too_large())),
        Err(fault) => Err(format!("it {fault}")),
    }
}
