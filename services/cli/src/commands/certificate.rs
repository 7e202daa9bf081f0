//! `tidegate certificate`: a private authority, and certificates from it.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tidegate_rpc::random_id;
use tidegate_rpc::watched::Contents;

use crate::private_file::{self, OWNER_ONLY};
use crate::values;

const AUTHORITY: &str = "ca";
const AUTHORITY_LIFE: Duration = Duration::from_secs(20 * 365 * 24 * 3600);
/// So that a machine whose clock is behind accepts a new certificate.
const BACKDATING: Duration = Duration::from_secs(3600);
const PUBLIC: u32 = 0o644;
const THIS_MACHINE: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate certificate node-1 --host 10.0.0.1\n  \
    tidegate up --tls-cert tls/node-1.pem --tls-key tls/node-1.key --tls-ca tls/ca.pem")]
pub(crate) struct Args {
    /// Writes NAME.pem and NAME.key for each, in place of any before; the name is also the certificate's first host
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Where the files go; ca.pem and ca.key are made there on first use
    #[arg(long, value_name = "DIR", default_value = "tls")]
    dir: PathBuf,
    /// Further host names and IP addresses that callers use [default: localhost, 127.0.0.1 and ::1]
    #[arg(long, value_name = "HOST,..", value_delimiter = ',')]
    host: Vec<String>,
    /// For a caller: it cannot be used to serve
    #[arg(long, conflicts_with = "host")]
    client: bool,
    /// How long the certificates last
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = values::duration)]
    valid_for: Duration,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(args.valid_for <= AUTHORITY_LIFE, "--valid-for is at most 7300d, the life of the authority");
    for name in &args.names {
        ensure!(!name.eq_ignore_ascii_case(AUTHORITY), "the name {name} is the authority's; choose another");
        ensure!(is_host(name), "{name:?} cannot name a certificate; use letters, digits, dots and hyphens");
    }
    for host in &args.host {
        let valid = is_host(host.strip_prefix("*.").unwrap_or(host));
        ensure!(valid, "{host:?} is not a host; write a name or an IP address, with no scheme or port");
    }
    let _lock = private_file::lock_beside(&args.dir.join(AUTHORITY))?;
    let authority = authority(&args.dir)?;
    for name in &args.names {
        let key = KeyPair::generate()?;
        save(&args.dir, name, &leaf(name, args)?.signed_by(&key, &authority)?.pem(), &key)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn is_host(text: &str) -> bool {
    ServerName::try_from(text).is_ok()
}

fn authority(directory: &Path) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let [certificate_path, key_path] = paths(directory, AUTHORITY);
    if !certificate_path.exists() && !key_path.exists() {
        let key = KeyPair::generate()?;
        save(directory, AUTHORITY, &authority_params(&key)?.self_signed(&key)?.pem(), &key)?;
    }
    let key = Contents::read(&key_path).context("certificates can be made only where the authority's key is")?;
    let key = KeyPair::from_pem(key.text()?).ok().ok_or_else(|| key.error("it holds no PKCS #8 key"))?;
    // The authority is rebuilt from its key, which is right only for one that this command made.
    let (file, name) = (Contents::read(&certificate_path)?, authority_name(&key));
    let is_ours = CertificateDer::pem_slice_iter(file.bytes())
        .flatten()
        .any(|certificate| certificate.windows(name.len()).any(|bytes| bytes == name.as_bytes()));
    ensure!(is_ours, file.error("this command did not make it from the ca.key beside it; give another --dir"));
    Ok(Issuer::new(authority_params(&key)?, key))
}

/// Each authority has a name of its own, so that an old and a new one can be trusted side by side.
fn authority_name(key: &KeyPair) -> String {
    let public = key.public_key_raw();
    format!("Tidegate CA {}", hex::encode(&public[public.len().saturating_sub(16)..][..8]))
}

fn authority_params(key: &KeyPair) -> anyhow::Result<CertificateParams> {
    let mut params = params(&authority_name(key), Vec::new(), AUTHORITY_LIFE)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn leaf(name: &str, args: &Args) -> anyhow::Result<CertificateParams> {
    let mut hosts = vec![name.to_owned()];
    let mut purposes = vec![ExtendedKeyUsagePurpose::ClientAuth];
    if !args.client {
        let further = if args.host.is_empty() { THIS_MACHINE.map(String::from).to_vec() } else { args.host.clone() };
        hosts.extend(further.into_iter().filter(|host| host != name));
        purposes.push(ExtendedKeyUsagePurpose::ServerAuth);
    }
    let mut params = params(name, hosts, args.valid_for)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = purposes;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

fn params(name: &str, hosts: Vec<String>, life: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(&hex::decode(random_id())?));
    let now = SystemTime::now();
    (params.not_before, params.not_after) = ((now - BACKDATING).into(), (now + life).into());
    Ok(params)
}

fn paths(directory: &Path, name: &str) -> [PathBuf; 2] {
    ["pem", "key"].map(|extension| directory.join(format!("{name}.{extension}")))
}

fn save(directory: &Path, name: &str, certificate: &str, key: &KeyPair) -> anyhow::Result<()> {
    let [certificate_path, key_path] = paths(directory, name);
    private_file::replace(&key_path, &key.serialize_pem(), OWNER_ONLY)?;
    private_file::replace(&certificate_path, certificate, PUBLIC)?;
    Ok(writeln!(stdout(), "{}\n{}", certificate_path.display(), key_path.display())?)
}
