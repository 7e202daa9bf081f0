//! Turns a recording into what a tap's user sees.

use std::mem::take;
use std::sync::Arc;

use gateway_proxy::upstream::{Backend, Replica};
use gateway_transcode::compression::Unreadable;
use gateway_transcode::redacted;
use gateway_transcode::schema::Schema;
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
    replica: Option<Arc<Replica>>,
    _room: Arc<Mutex<Recording>>,
}

impl Report {
    pub(super) fn take(recording: &mut Recording, shared: Arc<Mutex<Recording>>) -> Self {
        let replica = recording.progress.replica();
        let call = TappedCall {
            backend: recording.backend.as_ref().map(|it| it.name().to_owned()).unwrap_or_default(),
            replica: replica.as_ref().map(|it| it.address.to_string()).unwrap_or_default(),
            metadata: take(&mut recording.call.metadata),
            dropped_messages: take(&mut recording.call.dropped_messages),
            ..recording.call.clone()
        };
        Self {
            call,
            messages: take(&mut recording.messages),
            backend: recording.backend.clone(),
            replica,
            _room: shared,
        }
    }

    /// About how much there is to decode.
    pub(crate) fn weight(&self) -> usize {
        self.messages.iter().map(|it| if it.piece.flags == 0 { it.piece.size } else { MAX_MESSAGE_BYTES }).sum()
    }

    /// That of its own replica, since another's may have a secret field under another number, or not mark it.
    pub(super) async fn schema(&self) -> Option<Arc<Schema>> {
        self.backend.as_ref()?.schema_at(self.replica.as_ref()).await
    }

    pub(super) fn decode(self, schema: Option<Arc<Schema>>) -> TappedCall {
        let types = schema.as_ref().and_then(|schema| schema.method(&self.call.method)?.types.as_ref().ok());
        let mut written = 0;
        let decode = |message: Message| {
            let (is_reply, size) = (message.side == Side::Reply, message.piece.size as u32);
            let mut shown =
                TappedMessage { is_reply, size, offset: message.offset.try_into().ok(), ..Default::default() };
            let content = match types {
                _ if written > MAX_CONTENT_BYTES => Err("its call has shown enough at once".to_owned()),
                Some(types) => content(message, if is_reply { &types.output } else { &types.input }),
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

fn content(message: Message, descriptor: &MessageDescriptor) -> Result<prost_types::Value, String> {
    let too_large = || format!("it is over {} KiB", MAX_MESSAGE_BYTES >> 10);
    let (bytes, _share) = message.piece.kept.ok_or_else(too_large)?;
    let envelope = Envelope { flags: message.piece.flags, payload: bytes.into() };
    match message.encoding.open_blocking(envelope, MAX_MESSAGE_BYTES) {
        Ok(plain) => redacted::value(descriptor, plain),
        Err(Unreadable::TooLarge) => Err(too_large()),
        Err(fault) => Err(format!("it {fault}")),
    }
}
