//! Turns a recording into what a tap's user sees.

use std::mem::take;
use std::sync::Arc;

use gateway_proxy::upstream::{Backend, Replica};
use gateway_transcode::compression::Unreadable;
use gateway_transcode::redacted;
use gateway_transcode::schema::{Method, Schema};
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

    pub(super) fn path(&self) -> &str {
        &self.call.method
    }

    /// That of the process that it went to, since another may have a secret field under another number.
    pub(super) async fn schema(&self) -> Option<Arc<Schema>> {
        let backend = self.backend.as_ref()?;
        let Some((replica, link)) = &self.replica else { return backend.schema() };
        backend.schema_at(replica, link).await
    }

    /// It hides what is secret in any of `others` too.
    pub(super) fn decode(self, schema: Option<Arc<Schema>>, others: &[Arc<Schema>]) -> TappedCall {
        let own = schema.as_ref().and_then(|schema| schema.method(&self.call.method));
        let others = Vec::from_iter(others.iter().filter(|it| it.method(&self.call.method).is_some()).cloned());
        let mut written = 0;
        let decode = |message: Message| {
            let (is_reply, size) = (message.side == Side::Reply, message.piece.size as u32);
            let mut shown =
                TappedMessage { is_reply, size, offset: message.offset.try_into().ok(), ..Default::default() };
            let method = self.methods[message.side as usize].as_ref().or(own);
            let content = match method.and_then(|method| method.types.as_ref().ok()) {
                _ if written > MAX_CONTENT_BYTES => Err("its call has shown enough at once".to_owned()),
                Some(types) => content(message, if is_reply { &types.output } else { &types.input }, &others),
                // Without one, nobody can tell which of its bytes are secret.
                None => Err("its method has no schema".to_owned()),
            };
            written += content.as_ref().map_or(0, |content| content.encoded_len());
            match content {
                Ok(content) => shown.content = Some(content),
                Err(why) => shown.not_shown = why,
            }
            shown
        };
        TappedCall { messages: self.messages.into_iter().map(decode).collect(), ..self.call }
    }
}

fn content(
    message: Message,
    descriptor: &MessageDescriptor,
    others: &[Arc<Schema>],
) -> Result<prost_types::Value, String> {
    let too_large = || format!("it is over {} KiB", MAX_MESSAGE_BYTES >> 10);
    let (bytes, _share) = message.piece.kept.ok_or_else(too_large)?;
    let envelope = Envelope { flags: message.piece.flags, payload: bytes.into() };
    match message.encoding.open_blocking(envelope, MAX_MESSAGE_BYTES) {
        Ok(plain) => redacted::value(descriptor, plain, others),
        Err(Unreadable::TooLarge) => Err(too_large()),
        Err(fault) => Err(format!("it {fault}")),
    }
}
