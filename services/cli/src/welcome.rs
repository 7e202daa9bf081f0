//! What `tidegate up` prints: where it listens, and lines that work when pasted into another terminal.

use std::io::Write;
use std::path::Path;
use std::{env, fs};

use tidegate_rpc::Address;

use crate::connection::{DEFAULT_ADDRESS, default_data_dir};
use crate::roles::gateway::Listening;
use crate::tls::RoleTls;
use crate::token;

pub(crate) fn print(gateway: &Listening, data_dir: &Path, tls: &RoleTls) -> anyhow::Result<()> {
    let listening = &gateway.addresses;
    let mut text =
        format!("Tidegate is listening on {}, with its data in {}\n", Address::join(listening), data_dir.display());
    let first_tcp = listening.iter().find_map(|address| match address {
        Address::Tcp { port, tls, .. } if address.is_wildcard() => Some((format!("127.0.0.1:{port}"), *tls)),
        Address::Tcp { tls, .. } => Some((address.authority().to_string(), *tls)),
        _ => None,
    });
    if let Some((address, secure)) = first_tcp {
        text += &examples(&address, secure, gateway.console_note.clone(), data_dir, tls)?;
    }
    // A closed stdout is no reason to stop serving.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(())
}

fn examples(
    address: &str,
    secure: bool,
    console: Option<String>,
    data_dir: &Path,
    tls: &RoleTls,
) -> anyhow::Result<String> {
    let mut tidegate = program()?;
    let mut terminal = "another terminal";
    if token::from_environment()?.is_some() {
        terminal = "a terminal that has the same TIDEGATE_TOKEN";
    } else if default_data_dir().ok().as_deref() != Some(data_dir) {
        tidegate += &format!(" --data-dir {}", shlex::try_quote(&data_dir.to_string_lossy())?);
    }
    let token = format!("$({tidegate} token)");
    let mut client = tidegate.clone();
    if !address.parse::<Address>()?.is_loopback() {
        client = format!("TIDEGATE_TOKEN={token} {client}");
    }
    let quoted = shlex::try_quote(address)?;
    let (scheme, plaintext) = if secure { ("https", "") } else { ("http", " -plaintext") };
    if secure {
        client += &format!(" --endpoint {}", shlex::try_quote(&format!("https://{address}"))?);
    } else if address != DEFAULT_ADDRESS {
        client += &format!(" --endpoint {quoted}");
    }
    let flags = |names| if secure { tls.client_flags(names) } else { Ok(String::new()) };
    client += &flags(["--tls-ca", "--tls-cert", "--tls-key"])?;
    let curl = flags(["--cacert", "--cert", "--key"])?;
    let grpcurl = flags(["-cacert", "-cert", "-key"])?;
    let url = shlex::try_quote(&format!("{scheme}://{address}/tidegate/v1/jobs"))?.into_owned();
    let console = console.unwrap_or_else(|| {
        format!("Its console is at {scheme}://{address}/_tidegate/, and takes the token that `{tidegate} token` prints")
    });
    Ok(format!(
        "{console}\n\
         Try these in {terminal}:\n\n  {client} run -- echo hello\n  {client} status\n  \
         curl{curl} -H \"authorization: Bearer {token}\" {url}\n  grpcurl{plaintext}{grpcurl} {quoted} list\n\n"
    ))
}

/// The short name if the shell would find this very program by it, which is not so under `cargo run`.
fn program() -> anyhow::Result<String> {
    let this = env::current_exe()?;
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).find_map(|directory| fs::canonicalize(directory.join("tidegate")).ok());
    let name = if found.as_ref() == Some(&this) { "tidegate".into() } else { this.to_string_lossy() };
    Ok(shlex::try_quote(&name)?.into_owned())
}
