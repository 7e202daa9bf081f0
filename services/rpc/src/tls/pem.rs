//! Reads certificates and keys.

use std::sync::{Arc, LazyLock};

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::watched::{Contents, FileError};

pub(super) fn certificates(file: &Contents) -> Result<Vec<CertificateDer<'static>>, FileError> {
    // The parser's own errors quote the file, which may hold a key as well.
    let found = CertificateDer::pem_slice_iter(file.bytes()).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| file.error("it holds no whole certificate in PEM form"))
}

pub(super) fn key_pair(certificate: &Contents, key: &Contents) -> Result<Arc<SingleCertAndKey>, FileError> {
    Ok(Arc::new(certified_key(certificate, key)?.into()))
}

pub(super) fn certified_key(certificate: &Contents, key: &Contents) -> Result<CertifiedKey, FileError> {
    let chain = certificates(certificate)?;
    let private = PrivateKeyDer::from_pem_slice(key.bytes())
        .map_err(|_| key.error("it holds no unencrypted private key in PEM form"))?;
    CertifiedKey::from_der(chain, private, &super::provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => key.error("it is not the key of the certificate"),
        rustls::Error::InvalidCertificate(_) => certificate.error(format!("it is not valid X.509 version 3 ({error})")),
        _ => key.error("the key must be RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519"),
    })
}

pub(super) fn authorities(file: &Contents) -> Result<Arc<RootCertStore>, FileError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(file)?);
    if roots.is_empty() { Err(file.error("none of its certificates can be read")) } else { Ok(Arc::new(roots)) }
}

pub(super) fn system_authorities() -> Arc<RootCertStore> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    SYSTEM.clone()
}
