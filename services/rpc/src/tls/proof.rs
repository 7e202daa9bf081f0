//! Checks a connection's client certificate again as calls arrive, since a connection can outlast the trust in it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, UnixTime};
use tonic::Status;

use super::acceptor::{Acceptor, Trust};
use crate::Reason;

/// How often a certificate's dates are looked at, and how long its holder then has to connect again.
const RECHECK_SECONDS: u64 = 30;
/// One that is found to have expired longer ago gets no such time.
const LEEWAY_SECONDS: u64 = 2 * RECHECK_SECONDS;

/// What a client proved in its handshake. The default is for a connection that had none.
#[derive(Default)]
pub struct ClientProof(Option<Box<Certified>>);

struct Certified {
    own: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
    last: Mutex<Check>,
}

struct Check {
    by: Weak<Trust>,
    at: UnixTime,
    standing: Standing,
}

/// What becomes of a connection on which a call has arrived.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It goes on.
    Good,
    /// The call is served, and the client is told to connect again: its certificate has just expired, or is no longer
    /// asked for. Clients that renew their certificates so see no error.
    Lapsed,
    /// The call gets [`Standing::refusal`], and the client is told to connect again.
    Refused,
}

impl Standing {
    /// UNAVAILABLE, since a new connection may bring a better certificate.
    pub fn refusal() -> Status {
        let message = "this connection has no client certificate that is still trusted; connect again with one";
        Reason::CertificateUntrusted.error(message)
    }
}

impl ClientProof {
    pub(super) fn new(chain: &[CertificateDer<'static>], by: Weak<Trust>) -> Self {
        Self(chain.split_first().map(|(own, intermediates)| {
            let last = Mutex::new(Check { by, at: UnixTime::now(), standing: Standing::Good });
            Box::new(Certified { own: own.clone(), intermediates: intermediates.to_vec(), last })
        }))
    }

    /// `acceptor` is the one that a new connection would meet now.
    pub fn standing(&self, acceptor: Option<&Acceptor>) -> Standing {
        match &self.0 {
            Some(certified) => certified.standing(acceptor, UnixTime::now()),
            None if acceptor.is_some_and(Acceptor::needs_certificate) => Standing::Refused,
            None => Standing::Good,
        }
    }
}

impl Certified {
    fn standing(&self, acceptor: Option<&Acceptor>, now: UnixTime) -> Standing {
        let trust = match acceptor.map(Acceptor::trust) {
            Some(None) => return Standing::Refused,
            trust => trust.flatten(),
        };
        let by = trust.as_ref().map(Arc::downgrade).unwrap_or_default();
        let mut last = self.last.lock();
        let is_recent = last.at.as_secs().abs_diff(now.as_secs()) < RECHECK_SECONDS;
        if !(is_recent && last.by.ptr_eq(&by)) {
            let verifier = trust.as_ref().and_then(|trust| trust.verifier.as_ref());
            let was_valid =
                |at| verifier.map(|verifier| verifier.verify_client_cert(&self.own, &self.intermediates, at).is_ok());
            let lately = UnixTime::since_unix_epoch(Duration::from_secs(now.as_secs().saturating_sub(LEEWAY_SECONDS)));
            let standing = if was_valid(now) == Some(true) {
                Standing::Good
            } else if last.standing == Standing::Good && was_valid(lately) != Some(false) {
                Standing::Lapsed
            } else {
                Standing::Refused
            };
            *last = Check { by, at: now, standing };
        }
        last.standing
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    use super::*;
    use crate::tls::{KeyPairFiles, ServerFiles};

    #[test]
    fn an_expired_certificate_has_a_moment_to_connect_again_and_no_more() {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
        params.not_after = date_time_ymd(4000, 1, 1);
        let (certificate, end) = (params.self_signed(&key).unwrap(), params.not_after.unix_timestamp() as u64);
        let directory = tempfile::tempdir().unwrap();
        let [pem, key_file] = ["pem", "key"].map(|name| directory.path().join(name));
        std::fs::write(&pem, certificate.pem()).unwrap();
        std::fs::write(&key_file, key.serialize_pem()).unwrap();
        let key_pair = KeyPairFiles { certificate: pem.clone(), key: key_file };
        let acceptor = Acceptor::new(&ServerFiles {
            key_pair,
            other_key_pairs: Vec::new(),
            client_ca: Some(pem),
            client_optional: false,
        })
        .unwrap();

        let standings = |times: &[u64]| {
            let proof = ClientProof::new(&[certificate.der().clone()], Weak::new()).0.unwrap();
            let times = times.iter().map(|seconds| UnixTime::since_unix_epoch(Duration::from_secs(*seconds)));
            times.map(|now| proof.standing(Some(&acceptor), now)).collect::<Vec<_>>()
        };
        use Standing::*;
        assert_eq!(
            standings(&[end - 40, end + 1, end + 30, end + 31, end + 99]),
            [Good, Lapsed, Lapsed, Refused, Refused]
        );
        assert_eq!(standings(&[end - 40, end + 61]), [Good, Refused]);
        assert_eq!(ClientProof::default().standing(Some(&acceptor)), Refused);
    }
}
