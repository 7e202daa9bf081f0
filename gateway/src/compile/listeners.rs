//! Reads the listeners' certificates.

use gateway_proxy::settings::ListenerSettings;
use gateway_spec::{Problem, Profile, Spec, Transport};
use tidegate_rpc::Address;
use tidegate_rpc::tls::{Acceptor, ServerFiles};

pub(super) fn compile(spec: &Spec) -> Result<Vec<(Address, ListenerSettings)>, Problem> {
    // Listeners with the same files share an acceptor, so that each file is followed once.
    let mut loaded: Vec<(ServerFiles, Acceptor)> = Vec::new();
    let mut load = |transport: &Transport| {
        let Transport::Tls { files, key } = transport else { return Ok(None) };
        if let Some((_, acceptor)) = loaded.iter().find(|(known, _)| known == files) {
            return Ok(Some(acceptor.clone()));
        }
        let acceptor = key.blame(Acceptor::new(files))?;
        loaded.push((files.clone(), acceptor.clone()));
        Ok(Some(acceptor))
    };
    load(&spec.default_transport)?;
    let compile = |(address, profile): &(Address, Profile)| {
        Ok((address.clone(), ListenerSettings { profile: profile.clone(), own_acceptor: load(&profile.transport)? }))
    };
    spec.listeners.iter().map(compile).collect()
}
