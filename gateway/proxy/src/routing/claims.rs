//! Which back ends own a service when no route says.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidegate_rpc::{Reason, Refusal};
use tonic::Code;

use super::Snapshot;
use crate::upstream::{BackendSettings, DiscoveredSchema, SchemaSource};

pub(super) struct Claimant {
    pub(super) name: String,
    pub(super) config: Arc<BackendSettings>,
    pub(super) discovered: DiscoveredSchema,
}

impl Claimant {
    pub(super) fn has_never_answered(&self) -> bool {
        self.discovered.source == SchemaSource::Unknown
    }

    /// Whether its last schema is all that says what it serves.
    fn has_lost_reflection(&self) -> bool {
        let Self { config, discovered, .. } = self;
        config.services.is_none()
            && config.schema.is_by_reflection()
            && discovered.source == SchemaSource::None
            && !discovered.former_methods.is_empty()
    }
}

/// Why a service has no back end.
#[derive(Clone, Debug, PartialEq)]
pub enum Unclaimed {
    /// One that has never answered may own it.
    Undiscovered,
    /// These have no reflection, so any of them may own it.
    Ambiguous(Vec<String>),
    Nobody,
}

impl Unclaimed {
    /// The error for a call to `service`. `absent` is the code that says that nobody serves it.
    pub fn refusal(&self, snapshot: &Snapshot, service: &str, absent: Code) -> Refusal {
        match self {
            Self::Undiscovered => {
                let silent = snapshot.silent().map(|(backend, known)| match &known.error {
                    Some(error) => format!("{} ({error})", backend.name()),
                    None => format!("{} ({})", backend.name(), backend.describe_replicas()),
                });
                let silent = silent.take(5).collect::<Vec<_>>().join(", ");
                let message = format!(
                    "no back end is known to serve {service}, and back end {silent} has never answered; check that it runs"
                );
                Reason::BackendUndiscovered.refusal(message)
            }
            Self::Ambiguous(names) => {
                let message = format!(
                    "{service} may be at back end {}, which have no reflection; list their `services`, or mark one \
                     `default = true`",
                    names.join(" or ")
                );
                Reason::ServiceAmbiguous.refusal(message).with_code(absent)
            }
            Self::Nobody => {
                let message =
                    format!("no back end of this gateway serves {service}; `tidegate status` lists the services");
                Reason::ServiceUnknown.refusal(message).with_code(absent)
            }
        }
    }
}

/// The strongest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Strength {
    Listed,
    ListedByGlob,
    Described,
}

pub(super) struct ServiceOwners {
    /// By name.
    claimants: Vec<Claimant>,
    by_service: BTreeMap<String, Vec<(Strength, usize)>>,
    with_globs: Vec<usize>,
    silent: Vec<usize>,
    fallback: Result<Vec<usize>, Unclaimed>,
}

impl ServiceOwners {
    pub(super) fn new(claimants: Vec<Claimant>) -> Self {
        let (mut by_service, mut with_globs) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (place, Claimant { config, discovered, .. }) in claimants.iter().enumerate() {
            let mut claim =
                |service: &str, strength| by_service.entry(service.to_owned()).or_default().push((strength, place));
            let described = discovered.schema.iter().flat_map(|schema| schema.services());
            let Some(listed) = &config.services else {
                described.for_each(|service| claim(service, Strength::Described));
                continue;
            };
            listed.iter().filter_map(|glob| glob.literal()).for_each(|service| claim(service, Strength::Listed));
            with_globs.extend(listed.iter().any(|glob| glob.literal().is_none()).then_some(place));
        }
        let silent = places(&claimants, |claimant| claimant.config.services.is_none() && claimant.has_never_answered());
        Self { fallback: fallback(&claimants, &silent), claimants, by_service, with_globs, silent }
    }

    pub(super) fn all(&self) -> &[Claimant] {
        &self.claimants
    }

    pub(super) fn named(&self, name: &str) -> Option<&Claimant> {
        self.claimants.binary_search_by(|claimant| claimant.name.as_str().cmp(name)).ok().map(|at| &self.claimants[at])
    }

    pub(super) fn silent(&self) -> impl Iterator<Item = &Claimant> {
        self.silent.iter().map(|place| &self.claimants[*place])
    }

    pub(super) fn has_silent(&self) -> bool {
        !self.silent.is_empty()
    }

    pub(super) fn is_claimed(&self, service: &str) -> bool {
        self.by_service.contains_key(service) || self.listed_by_glob(service).next().is_some()
    }

    fn listed_by_glob(&self, service: &str) -> impl Iterator<Item = usize> {
        let lists =
            move |place: &usize| self.claimants[*place].config.services.iter().flatten().any(|it| it.matches(service));
        self.with_globs.iter().copied().filter(lists)
    }

    /// The back ends that claim `service`. Of those that speak a caller's version, the first gets the call.
    pub(super) fn of(&self, service: &str) -> Vec<&Claimant> {
        let mut claims = self.by_service.get(service).cloned().unwrap_or_default();
        claims.extend(self.listed_by_glob(service).map(|place| (Strength::ListedByGlob, place)));
        claims.sort_by_key(|(strength, place)| (*strength, !self.claimants[*place].config.default, *place));
        let mut seen = std::collections::HashSet::new();
        claims.into_iter().filter(|(_, place)| seen.insert(*place)).map(|(_, place)| &self.claimants[place]).collect()
    }

    /// The back ends that get the paths that nobody claims.
    pub(super) fn fallback(&self) -> Result<Vec<&Claimant>, Unclaimed> {
        self.fallback.clone().map(|places| places.into_iter().map(|place| &self.claimants[place]).collect())
    }

    /// The back ends that get the calls to `service`. A default one does not take them from one that has only lost its
    /// reflection.
    pub(super) fn owners(&self, service: &str) -> Result<Vec<&Claimant>, Unclaimed> {
        let claims = self.of(service);
        if !claims.is_empty() {
            return Ok(claims);
        }
        let fallback = self.fallback()?;
        let had_service = |it: &&Claimant| it.has_lost_reflection() && it.discovered.had_service(service);
        let former = Vec::from_iter(self.claimants.iter().filter(had_service));
        Ok(if former.is_empty() { fallback } else { former })
    }

    /// Reports each contest, except for services that are `settled`.
    pub(super) fn problems(&self, settled: impl Fn(&str) -> bool) -> Vec<String> {
        let mut problems = Vec::new();
        for service in self.by_service.keys() {
            if let Some([first, second]) = rivals(&self.of(service)).filter(|_| !settled(service)) {
                problems.push(format!(
                    "back ends {first} and {second} both claim {service}, and {first} gets its calls; add a route for \
                     it, or make them replicas of one back end"
                ));
            }
        }
        let has_default = self.claimants.iter().any(|it| it.config.default);
        for lost in self.claimants.iter().filter(|it| has_default && !it.config.default && it.has_lost_reflection()) {
            problems.push(format!(
                "back end {} gets the services of its last schema, but now has {}; mend that, or list its `services`",
                lost.name,
                lost.discovered.error.as_deref().unwrap_or("no reflection")
            ));
        }
        if let Err(Unclaimed::Ambiguous(names)) = &self.fallback {
            problems.push(format!(
                "back ends {} have no reflection, so none gets the paths that nobody claims; list their `services`, or \
                 mark one `default = true`",
                names.join(" and ")
            ));
        }
        problems
    }
}

fn places(claimants: &[Claimant], test: fn(&Claimant) -> bool) -> Vec<usize> {
    (0..claimants.len()).filter(|place| test(&claimants[*place])).collect()
}

fn fallback(claimants: &[Claimant], silent: &[usize]) -> Result<Vec<usize>, Unclaimed> {
    let defaults = places(claimants, |claimant| claimant.config.default);
    if !defaults.is_empty() {
        return Ok(defaults);
    }
    if !silent.is_empty() {
        return Err(Unclaimed::Undiscovered);
    }
    let opaque = places(claimants, |claimant| {
        claimant.config.services.is_none() && claimant.discovered.source == SchemaSource::None
    });
    let candidates: Vec<_> = opaque.iter().map(|place| &claimants[*place]).collect();
    match rivals(&candidates) {
        _ if opaque.is_empty() => Err(Unclaimed::Nobody),
        Some(_) => Err(Unclaimed::Ambiguous(candidates.iter().map(|claimant| claimant.name.clone()).collect())),
        None => Ok(opaque),
    }
}

/// The first two that no caller's version could tell apart. A newer back end that also speaks the old version is none.
fn rivals<'a>(claimants: &[&'a Claimant]) -> Option<[&'a str; 2]> {
    let newest = |claimant: &Claimant| claimant.config.spoken_versions().max();
    claimants.iter().enumerate().find_map(|(place, second)| {
        let first = claimants[..place].iter().find(|first| newest(first) == newest(second))?;
        Some([first.name.as_str(), second.name.as_str()])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Back ends `a`, `b` and so on, each with its keys and whether it has answered that it has no reflection.
    fn claims(backends: &[(&str, bool)]) -> ServiceOwners {
        let claimant = |(name, (keys, answered)): (char, &(&str, bool))| {
            let source = if *answered { SchemaSource::None } else { SchemaSource::Unknown };
            let discovered = DiscoveredSchema { source, ..DiscoveredSchema::default() };
            let config = BackendSettings { config: toml::from_str(keys).unwrap(), connector: None, secret: None };
            Claimant { name: name.into(), config: Arc::new(config), discovered }
        };
        ServiceOwners::new(('a'..='z').zip(backends).map(claimant).collect())
    }

    fn names(claimants: Vec<&Claimant>) -> String {
        claimants.iter().map(|claimant| claimant.name.as_str()).collect()
    }

    #[test]
    fn a_name_beats_a_glob_and_the_default_wins_a_tie() {
        let listed = ["services = ['p.*']", "services = ['p.S']", "services = ['p.S', '*']\ndefault = true"];
        let claims = claims(&listed.map(|keys| (keys, true)));
        assert_eq!(["p.S", "p.T", "q.S"].map(|service| names(claims.of(service))), ["cba", "ca", "c"]);
        assert_eq!((claims.problems(|_| false).len(), claims.problems(|_| true).len()), (1, 0));
    }

    #[test]
    fn unclaimed_paths_go_to_the_default_or_else_the_only_one_known_to_have_no_reflection() {
        let fallback = |backends: &[(&str, bool)]| claims(backends).fallback().map(names);
        assert_eq!(fallback(&[("", true), ("default = true", false)]), Ok("b".into()));
        assert_eq!(fallback(&[("", true), ("services = ['p.S']", false)]), Ok("a".into()));
        assert_eq!(fallback(&[("", true), ("", false)]), Err(Unclaimed::Undiscovered));
        assert_eq!(fallback(&[("", true), ("", true)]), Err(Unclaimed::Ambiguous(vec!["a".into(), "b".into()])));
        assert_eq!(fallback(&[("versions = 1", true), ("versions = '1-2'", true)]), Ok("ab".into()));
        assert_eq!(fallback(&[("services = ['p.S']", true)]), Err(Unclaimed::Nobody));
    }
}
