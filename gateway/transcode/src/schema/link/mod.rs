//! Makes the types for JSON out of files from any compiler.
//!
//! Servers misname their imports, leave them out, and send some files twice. So files count for nothing here. Each
//! top-level definition is linked by the names that it uses, and a fault in it costs only the methods that need it.

mod definition;
mod descriptors;
mod features;
mod lower;
mod pool;
mod redaction;
mod symbols;
mod uses;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use prost_reflect::{DescriptorPool, FileDescriptor, MethodDescriptor};

use self::definition::Definition;
use self::descriptors::FileProto;
pub(crate) use self::features::{Annotations, is_closed, is_redacted};
use self::lower::Lowering;
use self::pool::{Pool, Unit};
use self::redaction::Marks;
use self::symbols::{Sort, Symbols};
pub(super) use self::uses::Uses;
use super::file::File;
use super::revision::Whole;
use super::{Secrets, builtin};

/// Stands for the types of a method that has no JSON, so that its service keeps its other methods.
const PLACEHOLDER: &str = ".google.protobuf.Empty";

#[derive(Default)]
pub(super) struct Linked {
    pub(super) types: DescriptorPool,
    /// The reason for each service and method that has no JSON, by full name.
    faults: HashMap<String, String>,
    /// The names that types which are used and not defined may have.
    pub(super) missing: BTreeSet<String>,
    /// For each file, those that it uses and does not import.
    pub(super) unlisted_imports: BTreeMap<String, BTreeSet<String>>,
    pub(super) uses: Uses,
    pub(super) secrets: Secrets,
    pub(super) whole: Arc<Whole>,
}

impl Linked {
    pub(super) fn new(files: &[File]) -> Self {
        let mut linker =
            Linker { imported: files.iter().map(|file| (file.name(), file)).collect(), ..Linker::default() };
        let (mut types, services) = linker.choose(files);
        let symbols = std::mem::take(&mut linker.symbols);
        let marks = Marks::of(types.first.iter().chain(&types.options).map(|definition| &definition.proto), &symbols);
        let all =
            types.first.iter().chain(types.repeats.iter().map(|(_, it)| it)).chain(&types.options).chain(&services);
        linker.linked.uses = Uses::of(all, &symbols);
        let mut units: Vec<_> = types.first.iter_mut().map(|it| linker.lower(it, &symbols, &marks)).collect();
        for (place, mut repeat) in types.repeats {
            let unit = &mut units[place];
            if !same_meaning(&linker.lower(&mut repeat, &symbols, &marks).proto, &unit.proto) {
                let (name, one, other) = (&unit.proto.name, types.first[place].file.name(), repeat.file.name());
                unit.fault = Some(format!("{one} and {other} define {name} differently"));
            }
        }
        linker.pool.extend(units);
        let services = services.into_iter().map(|service| linker.lower_service(service, &symbols, &marks)).collect();
        linker.pool.extend(services);

        let Linker { mut linked, pool, .. } = linker;
        let services = pool.units.into_iter().filter(|unit| unit.proto.service.is_some());
        linked.faults.extend(services.filter_map(|unit| Some((unit.proto.name, unit.fault?))));
        Self { types: pool.types, ..linked }
    }

    /// The error says why the method has no JSON.
    pub(super) fn method(&self, service: &str, method: &str) -> Result<MethodDescriptor, String> {
        if let Some(fault) = self.faults.get(service).or_else(|| self.faults.get(&format!("{service}.{method}"))) {
            return Err(fault.clone());
        }
        let found = self.types.get_service_by_name(service).and_then(|it| it.methods().find(|it| it.name() == method));
        found.ok_or_else(|| format!("{service} cannot be decoded"))
    }
}

#[derive(Default)]
struct Linker<'a> {
    linked: Linked,
    pool: Pool,
    symbols: Symbols,
    imported: HashMap<&'a str, &'a File>,
    /// The files that have each definition. The schema's own come last.
    homes: Vec<Vec<&'a str>>,
}

#[derive(Default)]
struct Types<'a> {
    first: Vec<Definition<'a>>,
    /// Each with the place of the first that has its name.
    repeats: Vec<(usize, Definition<'a>)>,
    /// The extensions that declare options.
    options: Vec<Definition<'a>>,
}

impl<'a> Linker<'a> {
    /// The types and the services. JSON depends on the exact shape of the well-known types, so those are our own.
    fn choose(&mut self, files: &'a [File]) -> (Types<'a>, Vec<Definition<'a>>) {
        let (well_known, fallbacks): (Vec<&File>, Vec<_>) =
            builtin::ambient_files().partition(|file| file.package() == "google.protobuf");
        let (mut types, mut services, mut places) = (Types::default(), BTreeMap::new(), HashMap::new());
        let mut built_in = 0;
        for (round, files) in [well_known, files.iter().collect(), fallbacks].into_iter().enumerate() {
            for definition in files.into_iter().flat_map(definition::all_in) {
                let (name, file) = (definition.proto.name.clone(), definition.file.name());
                if definition.proto.service.is_some() {
                    services.entry(name).or_insert(definition);
                    continue;
                }
                match places.entry(name) {
                    _ if definition.proto.extension.as_ref().is_some_and(lower::is_option) => {
                        types.options.push(definition)
                    }
                    Entry::Vacant(vacancy) => {
                        self.symbols.add(&definition.proto, *vacancy.insert(types.first.len()));
                        self.homes.push(vec![file]);
                        types.first.push(definition);
                    }
                    Entry::Occupied(place) if round == 1 => {
                        self.homes[*place.get()].push(file);
                        types.repeats.extend((*place.get() >= built_in).then_some((*place.get(), definition)));
                    }
                    Entry::Occupied(_) => {}
                }
            }
            if round == 0 {
                built_in = types.first.len();
            }
        }
        services.retain(|name, _| !places.contains_key(name));
        (types, services.into_values().collect())
    }

    fn lower(&mut self, definition: &mut Definition<'_>, symbols: &Symbols, marks: &Marks) -> Unit {
        let lowering = Lowering::of(definition, symbols, marks);
        lowering.secrets.iter().for_each(|(message, number, name)| self.linked.secrets.add(message, *number, name));
        let fault = self.note(definition.file, &lowering).or(lowering.fault);
        let (proto, needs) = (std::mem::take(&mut definition.proto), lowering.needs.into_iter().collect());
        Unit { proto, needs, fault: definition.features.clone().err().or(fault) }
    }

    fn lower_service(&mut self, definition: Definition<'_>, symbols: &Symbols, marks: &Marks) -> Unit {
        let Definition { mut proto, file, features } = definition;
        let mut needs = BTreeSet::from_iter(symbols.find("", PLACEHOLDER).map(|(_, symbol)| symbol.within));
        for method in proto.service.iter_mut().flat_map(|service| &mut service.method) {
            let mut lowering = Lowering::new(symbols, marks, Default::default());
            let sorts = [&mut method.input_type, &mut method.output_type].map(|it| lowering.refer(&proto.name, it));
            let fault = (self.note(file, &lowering))
                .or_else(|| lowering.needs.iter().find_map(|need| self.pool.units[*need].fault.clone()))
                .or_else(|| (sorts != [Some(Sort::Message); 2]).then(|| "its types are not messages".to_owned()));
            match fault {
                Some(fault) => {
                    self.linked.faults.insert(format!("{}.{}", proto.name, method.name), fault);
                    (method.input_type, method.output_type) = (PLACEHOLDER.to_owned(), PLACEHOLDER.to_owned());
                }
                None => needs.extend(lowering.needs),
            }
        }
        Unit { proto, needs: needs.into_iter().collect(), fault: features.err() }
    }

    /// Keeps what a definition in `file` has shown to be lacking, and returns its fault.
    fn note(&mut self, file: &File, lowering: &Lowering<'_>) -> Option<String> {
        let is_visible = |home: &&str| *home == file.name() || file.imports().iter().any(|import| import == home);
        let may_pass_on =
            |import: &String| self.imported.get(import.as_str()).is_some_and(|it| it.has_public_imports());
        for homes in lowering.needs.iter().map(|need| &self.homes[*need]) {
            if !homes.iter().any(is_visible) && !file.imports().iter().any(may_pass_on) {
                let unlisted = self.linked.unlisted_imports.entry(file.name().to_owned()).or_default();
                unlisted.extend(homes.last().map(|home| (*home).to_owned()));
            }
        }
        self.linked.missing.extend(lowering.missing.iter().flat_map(|missing| missing.meanings.clone()));
        let missing = lowering.missing.first()?;
        Some(format!("{} uses the type {}, which no file of the schema defines", file.name(), missing.name))
    }
}

/// A linked definition as a file with no comments or imports, and of a service's methods only `method`, if given.
pub(super) fn bare(definition: &FileDescriptor, method: Option<&str>) -> Bytes {
    let proto = FileProto::decode(definition.encode_to_vec().as_slice()).unwrap_or_default();
    let mut proto = FileProto { dependency: Vec::new(), comments: None, ..proto };
    if let Some((service, method)) = proto.service.as_mut().zip(method) {
        service.method.retain(|it| it.name == method);
    }
    proto.encode_to_vec().into()
}

fn same_meaning(one: &FileProto, other: &FileProto) -> bool {
    (&one.message, &one.enumeration, &one.extension) == (&other.message, &other.enumeration, &other.extension)
}
