//! A server's certificates, and the choice among them by the name that a client asks for (SNI).

use std::sync::Arc;

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use webpki::EndEntityCert;

use super::{KeyPairFiles, pem};
use crate::watched::{FileError, Watched};

/// Each as its files last had it. The first is for the clients that ask for no name, or for one that none has.
#[derive(Debug)]
pub(super) struct Certificates(Vec<Watched<Certificate>>);

#[derive(Debug)]
struct Certificate {
    key: Arc<CertifiedKey>,
    /// Its DNS names, which may begin with `*.`.
    names: Vec<String>,
}

impl Certificates {
    pub(super) fn load<'a>(pairs: impl Iterator<Item = &'a KeyPairFiles>) -> Result<Self, FileError> {
        let load = |pair: &KeyPairFiles| {
            Watched::load(pair.paths(), |files| {
                let key = pem::certified_key(&files[0], &files[1])?;
                let own = key.cert.first().and_then(|first| EndEntityCert::try_from(first).ok());
                let names = own.iter().flat_map(|own| own.valid_dns_names()).map(str::to_ascii_lowercase).collect();
                Ok(Certificate { key: Arc::new(key), names })
            })
        };
        pairs.map(load).collect::<Result<_, _>>().map(Self)
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
        // A wildcard stands for one label, and yields to the name itself.
        let wildcard = name.split_once('.').map(|(_, parent)| format!("*.{parent}"));
        let named = [Some(name), wildcard].into_iter().flatten().find_map(|name| {
            self.0
                .iter()
                .map(Watched::get)
                .find(|one| one.names.contains(&name) && one.key.key.choose_scheme(hello.signature_schemes()).is_some())
        });
        named.or_else(|| self.0.first().map(Watched::get)).map(|chosen| chosen.key.clone())
    }
}
