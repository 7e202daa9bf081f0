//! The name in a client's certificate.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];

/// A verified certificate's name: its first URI (such as a SPIFFE id), else its first DNS name, else its common name.
#[derive(Clone, Debug)]
pub struct ClientName(Arc<str>);

impl ClientName {
    pub(super) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let certificate = EndEntityCert::try_from(certificate).ok()?;
        let alternative = certificate.valid_uri_names().chain(certificate.valid_dns_names()).next();
        alternative.map(Arc::from).or_else(|| common_name(certificate.subject()).map(Arc::from)).map(Self)
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// `subject` is the inside of an X.501 `Name`. Of several common names, the last is the most specific.
fn common_name(subject: &[u8]) -> Option<String> {
    let name = yasna::construct_der(|writer| writer.write_sequence(|writer| writer.next().write_der(subject)));
    let attribute = |reader: yasna::BERReader<'_, '_>| {
        reader.read_sequence(|reader| Ok((reader.next().read_oid()?, reader.next().read_tagged_der()?)))
    };
    let parts = yasna::parse_ber(&name, |reader| reader.collect_sequence_of(|part| part.collect_set_of(attribute)));
    let (_, value) = parts.ok()?.into_iter().flatten().rfind(|(kind, _)| kind.components()[..] == COMMON_NAME)?;
    String::from_utf8(value.value().to_vec()).ok()
}
