//! What the proxy and the transcoder tell each other of a call's types, since a replica may have other ones.

use std::sync::Arc;

use bytes::Bytes;
use gateway_transport::envelope::{self, Decoder};

use super::json::{self, recode};
use crate::schema::{Compatibility, Method, Schemas};

/// An extension of a request whose messages the gateway has encoded. Each chunk of its body holds whole ones.
#[derive(Clone)]
pub struct Converted {
    pub by: Arc<Method>,
    /// The whole body, unless it is a stream.
    pub whole: Option<Bytes>,
}

/// An extension of a response: the method as the process that answered has it.
#[derive(Clone)]
pub struct AnsweredBy(pub Arc<Method>);

impl Converted {
    /// The `whole` body has been made. That may have brought the types of its `Any`s into the `schemas`.
    pub fn complete(&mut self, whole: Option<Bytes>, schemas: &Schemas) {
        self.whole = whole;
        if let Some(later) = schemas.current().method(&self.by.path)
            && self.by.read_by(later) == Compatibility::Full
        {
            self.by = later.clone();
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
