//! The name in a client's certificate.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{AnyRef, Tag};
use x509_cert::name::Name;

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
    let name: Name = AnyRef::new(Tag::Sequence, subject).ok()?.decode_as().ok()?;
    let AttributeTypeAndValue { value, .. } = name.iter().filter(|attribute| attribute.oid == COMMON_NAME).last()?;
    String::from_utf8(value.value().to_vec()).ok()
}
