//! What the proxy and the transcoder tell each other of a call's types, since a replica may have other ones.

use std::sync::Arc;

use bytes::Bytes;
use gateway_transport::envelope::{self, Decoder};

use super::json::{self, recode};
use super::late_types::{Describer, Latest};
use crate::schema::{Method, Schemas};

/// An extension of a request whose messages the gateway has encoded. Each chunk of its body holds whole ones.
#[derive(Clone)]
pub struct Converted {
    pub by: Arc<Method>,
    /// The whole body, unless it is a stream.
    pub whole: Option<Bytes>,
    pub(super) latest: Latest,
}

/// An extension of a response.
#[derive(Clone)]
pub struct AnsweredBy {
    /// As the process that answered has it.
    pub method: Arc<Method>,
    /// That process, to be asked for other types. A stored reply has none, and so no other types.
    pub describer: Option<Arc<dyn Describer>>,
}

impl AnsweredBy {
    /// What to ask for the types in an answer. `schemas` stand in if the operator has said not to ask who answered.
    pub(super) fn describer_of<'a>(answer: Option<&'a Self>, schemas: &'a Schemas) -> Option<&'a dyn Describer> {
        answer.map_or(Some(schemas), |it| it.describer.as_deref())
    }
}

impl Converted {
    pub fn stored(by: Arc<Method>, whole: Bytes) -> Self {
        Self { by, whole: Some(whole), latest: Latest::default() }
    }

    /// Whether messages that are still to be encoded may hold types that `by` lacks.
    pub fn may_grow(&self) -> bool {
        self.whole.is_none() && self.latest.is_kept()
    }

    /// Takes in the types that were learnt for the messages so far.
    pub fn catch_up(&mut self) {
        if let Some(latest) = self.latest.get() {
            self.by = latest;
        }
    }

    /// A `chunk` of the body as `reader` must get it. The error names a field that it cannot be given.
    /// See [`recode()`] for `is_opaque`.
    pub fn recode(&self, chunk: &[u8], reader: &Method, is_opaque: &dyn Fn(&str) -> bool) -> Result<Bytes, String> {
        let input = |method| json::types(method).map(|types| &types.input).map_err(|it| it.message().to_owned());
        let (from, to, mut framed) = (input(&self.by)?, input(reader)?, Vec::new());
        let mut decoder = Decoder::new(chunk.len());
        decoder.push(chunk);
        while let Ok(Some(message)) = decoder.pop() {
            framed.extend_from_slice(&envelope::encode(0, &recode(message.payload, from, to, is_opaque)?));
        }
        Ok(framed.into())
    }
}
