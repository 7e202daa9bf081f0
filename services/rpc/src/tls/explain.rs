//! Puts a failed handshake in words.

use std::io::{self, ErrorKind};

use rustls::{AlertDescription as Alert, CertificateError, Error};

/// Rewords an error that a client met before the server's first data. "It" is the server.
pub(super) fn for_client(error: io::Error) -> io::Error {
    let words = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidMessage(_)) => {
            "it answered in plaintext, not TLS; give it a certificate, or call it without TLS".to_owned()
        }
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
            "its TLS certificate is not from a trusted authority; name that CA, by --tls-ca or tls.ca".to_owned()
        }
        Some(Error::InvalidCertificate(problem)) => format!("its TLS certificate is refused: {problem}"),
        Some(Error::AlertReceived(Alert::CertificateRequired)) => {
            "it requires a TLS client certificate; give one, by --tls-cert and --tls-key or tls.cert and tls.key"
                .to_owned()
        }
        Some(Error::AlertReceived(Alert::CertificateExpired)) => "our TLS client certificate has expired".to_owned(),
        Some(Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::DecryptError),
        )) => format!("it does not trust our TLS client certificate ({alert:?}); use one from its CA"),
        Some(Error::AlertReceived(Alert::NoApplicationProtocol)) => {
            "it speaks TLS, but not our version of HTTP".to_owned()
        }
        Some(other) => format!("the TLS handshake failed: {other}"),
        None if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
            "it hung up during the TLS handshake; it may expect plaintext, or a client certificate".to_owned()
        }
        None => return error,
    };
    io::Error::new(error.kind(), words)
}
