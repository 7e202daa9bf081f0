//! The names that a generated client gives to its classes and functions.

use std::collections::{BTreeMap, HashMap, HashSet};

/// Each thing's name without its package, or with it where two would be alike.
pub(super) struct ShortNames(HashMap<String, String>);

impl ShortNames {
    /// Takes full names, each with the length of its package.
    pub(super) fn new(names: impl Iterator<Item = (String, usize)>) -> Self {
        let names: BTreeMap<_, _> = names.collect();
        let short = |name: &str, package: usize| pascal_case(&name[package..]);
        let mut uses = HashMap::<_, usize>::new();
        names.iter().for_each(|(name, package)| *uses.entry(short(name, *package).to_lowercase()).or_default() += 1);
        let mut taken = Taken::default();
        let choose = |(name, package): (String, usize)| {
            let short = short(&name, package);
            let chosen = taken.free(if uses[&short.to_lowercase()] == 1 { short } else { pascal_case(&name) });
            (name, chosen)
        };
        Self(names.into_iter().map(choose).collect())
    }

    pub(super) fn of<'a>(&'a self, full_name: &'a str) -> &'a str {
        self.0.get(full_name).map_or(full_name, String::as_str)
    }
}

/// The names that are in use, in any case.
#[derive(Default)]
pub(super) struct Taken(HashSet<String>);

impl Taken {
    /// Takes `name`, with a number after it if need be.
    pub(super) fn free(&mut self, name: String) -> String {
        let numbered = (2_u64..).map(|number| format!("{name}{number}"));
        let mut candidates = std::iter::once(name.clone()).chain(numbered);
        candidates.find(|candidate| self.0.insert(candidate.to_lowercase())).unwrap_or_default()
    }
}

fn pascal_case(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(|word| word[..1].to_ascii_uppercase() + &word[1..]).collect()
}

#[test]
fn a_package_shows_only_where_it_tells_two_names_apart() {
    let all = [("shop.v1.Order", 7), ("shop.v1.Order.Line", 7), ("shop.v1.Status", 7), ("google.rpc.Status", 10)];
    let names = ShortNames::new(all.iter().map(|(name, package)| (name.to_string(), *package)));
    assert_eq!(all.map(|(name, _)| names.of(name)), ["Order", "OrderLine", "ShopV1Status", "GoogleRpcStatus"]);
    let alike = ShortNames::new([("a.B.C".to_owned(), 1), ("a.BC".to_owned(), 1)].into_iter());
    assert_eq!([alike.of("a.B.C"), alike.of("a.BC")], ["ABC", "ABC2"]);
}
