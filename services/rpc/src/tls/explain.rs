//! Puts a failed handshake in words.

use std::io::{self, ErrorKind};

use rustls::{AlertDescription as Alert, CertificateError, Error};

/// Rewords an error that a client met before the server's first data.
pub(super) fn for_client(error: io::Error) -> io::Error {
    let words = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(refusal) => in_words(refusal, "--tls-ca or tls.ca"),
        None if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
            "it hung up during the TLS handshake; it may expect plaintext, or a client certificate".to_owned()
        }
        None => return error,
    };
    io::Error::new(error.kind(), words)
}

/// The innermost cause of another library's error, reworded if it is a client's failed handshake. `ca_setting`
/// is where that client's authorities are named.
pub fn cause_of(error: &(dyn std::error::Error + 'static), ca_setting: &str) -> String {
    let mut cause = crate::status::root_cause(error);
    // An `io::Error` does not count what it wraps as its source.
    while let Some(inner) = cause.downcast_ref().and_then(io::Error::get_ref) {
        cause = inner;
    }
    cause.downcast_ref().map_or_else(|| cause.to_string(), |error| in_words(error, ca_setting))
}

/// "It" is the server.
fn in_words(error: &Error, ca_setting: &str) -> String {
    match error {
        Error::InvalidMessage(_) => {
            "it answered in plaintext, not TLS; give it a certificate, or call it without TLS".to_owned()
        }
        Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            format!("its TLS certificate is not from a trusted authority; name that CA, by {ca_setting}")
        }
        Error::InvalidCertificate(problem) => format!("its TLS certificate is refused: {problem}"),
        Error::AlertReceived(Alert::CertificateRequired) => {
            "it requires a TLS client certificate; give one, by --tls-cert and --tls-key or tls.cert and tls.key"
                .to_owned()
        }
        Error::AlertReceived(Alert::CertificateExpired) => "our TLS client certificate has expired".to_owned(),
        Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::DecryptError),
        ) => format!("it does not trust our TLS client certificate ({alert:?}); use one from its CA"),
        Error::AlertReceived(Alert::NoApplicationProtocol) => "it speaks TLS, but not our version of HTTP".to_owned(),
        other => format!("the TLS handshake failed: {other}"),
    }
}

#[test]
fn a_refused_certificate_is_explained_however_it_is_wrapped() {
    let refusal = io::Error::other(io::Error::other(Error::InvalidCertificate(CertificateError::UnknownIssuer)));
    assert!(cause_of(&refusal, "jwks_ca").ends_with("not from a trusted authority; name that CA, by jwks_ca"));
}
