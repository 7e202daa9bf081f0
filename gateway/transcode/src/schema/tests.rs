use std::convert::Infallible;
use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use gateway_transport::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use prost_types::{FileDescriptorProto, FileDescriptorSet};
use tidegate_test_backend::{Backend, ECHO_SERVICE, Options, Reflection};
use tonic::Status;
use tower::service_fn;

use super::*;

async fn fetch(backend: &Backend) -> Result<Schema, FetchError> {
    fetch_counting(backend, &mut ReflectionOrder::default(), &mut 0).await
}

async fn fetch_counting(backend: &Backend, order: &mut ReflectionOrder, calls: &mut u32) -> Result<Schema, FetchError> {
    let stream = TokioIo::new(tokio::net::TcpStream::connect(backend.address()).await.unwrap());
    let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    Schema::fetch(
        service_fn(move |mut request: Request<Body>| {
            *calls += 1;
            *request.uri_mut() = format!("http://backend{}", request.uri()).parse().unwrap();
            let response = sender.clone().send_request(request);
            async { response.await.map(|response| response.map(|body| Body::new(tonic::body::Body::new(body)))) }
        }),
        order,
        &BTreeSet::new(),
        &Linker::default(),
    )
    .await
}

pub(crate) fn compile(files: &[(&str, &str)]) -> Result<Schema, String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    Schema::from_protos(&[directory.path().to_owned()], &[]).map_err(|error| error.to_string())
}

/// A service in `package` whose message, in a file of its own, has one field.
fn small_api(package: &str, field: &str) -> Schema {
    let types = format!("syntax = 'proto3'; package {package}; message M {{ string {field} = 1; }}");
    let api =
        format!("syntax = 'proto3'; package {package}; import 'types.proto'; service S {{ rpc Do(M) returns (M); }}");
    compile(&[("types.proto", &types), ("api.proto", &api)]).unwrap()
}

fn edited(schema: &Schema, edit: impl Fn(&mut FileDescriptorProto)) -> Vec<File> {
    let edit = |file: &File| {
        let mut file = FileDescriptorProto::decode(file.bytes.clone()).unwrap();
        edit(&mut file);
        File::decode(file.encode_to_vec().into()).unwrap()
    };
    schema.files.iter().map(edit).collect()
}

/// What a client learns from the gateway's reflection.
async fn reflected(schemas: impl IntoIterator<Item = Schema>) -> Schema {
    let published = Schemas::default();
    published.publish(Publication { schemas: schemas.into_iter().map(Arc::new).collect(), ..Publication::default() });
    let answer = |request| async { Ok::<_, Infallible>(reflection::answer(published.clone(), request).await) };
    Schema::fetch(service_fn(answer), &mut ReflectionOrder::default(), &BTreeSet::new(), &Linker::default())
        .await
        .unwrap()
}

fn input_field(schema: &Schema, path: &str) -> String {
    schema.method(path).unwrap().types.as_ref().unwrap().input.get_field(1).unwrap().name().to_owned()
}

#[tokio::test(start_paused = true)]
async fn callers_of_reflection_have_a_back_end_asked_ten_times_a_second_at_most() {
    struct Ignorant;
    impl TypeSource for Ignorant {
        fn ask_for<'a>(&'a self, _: &'a str) -> futures_util::future::BoxFuture<'a, Option<bool>> {
            Box::pin(async { Some(false) })
        }
    }
    let (published, schema) = (Schemas::default(), small_api("a", "b").with_source(Some(Arc::new(Ignorant))));
    published.publish(Publication { schemas: vec![Arc::new(schema)], ..Publication::default() });
    let began = tokio::time::Instant::now();
    for number in 0..=20 {
        assert!(published.learn_anywhere(&format!("a.Gone{number}")).await.is_none());
        assert!(published.learn_anywhere("a.M").await.is_some());
    }
    assert_eq!(began.elapsed().as_millis(), 2000);
}

#[tokio::test]
async fn only_the_first_fetch_tries_a_version_that_the_server_lacks() {
    let backend = Options { reflection: Reflection::V1alpha, ..Options::default() }.start().await;
    let (mut order, mut calls) = (ReflectionOrder::default(), 0);
    for expected in [2, 3, 4] {
        fetch_counting(&backend, &mut order, &mut calls).await.unwrap();
        assert_eq!(calls, expected);
    }
}

#[tokio::test]
async fn either_version_of_reflection_gives_the_whole_schema() {
    let mut schemas = Vec::new();
    for reflection in [Reflection::V1, Reflection::V1alpha] {
        let schema = fetch(&Options { reflection, ..Options::default() }.start().await).await.unwrap();
        assert_eq!(schema.services().collect::<Vec<_>>(), [ECHO_SERVICE, "test.mirror.v1.MirrorService"]);
        assert_eq!(schema.problems(), [""; 0]);
        let get = schema.method("/test.echo.v1.EchoService/Get").unwrap();
        assert!(get.idempotent && get.side_effect_free && get.types.is_ok() && get.bindings.len() == 1);
        assert!(!schema.method("/test.echo.v1.EchoService/Echo").unwrap().idempotent);
        schemas.push(schema);
    }
    assert_eq!(schemas[0], schemas[1]);
}

#[tokio::test]
async fn no_reflection_is_told_from_no_answer() {
    let backend = Options { reflection: Reflection::None, ..Options::default() }.start().await;
    assert!(matches!(fetch(&backend).await, Err(FetchError::NoReflection(..))));
    let refusing = service_fn(|_| async { Err::<Response<Body>, _>(std::io::Error::other("refused")) });
    let (mut order, wanted) = (ReflectionOrder::default(), BTreeSet::new());
    let refused = Schema::fetch(refusing, &mut order, &wanted, &Linker::default()).await;
    assert!(matches!(refused, Err(FetchError::Down(cause)) if cause == "refused"));
    let unavailable = service_fn(|_| async { Ok::<_, Infallible>(Status::unavailable("").into_http()) });
    assert!(matches!(
        Schema::fetch(unavailable, &mut order, &wanted, &Linker::default()).await,
        Err(FetchError::Busy(..))
    ));
}

#[tokio::test]
async fn a_refusal_is_not_hidden_by_the_version_of_reflection_that_is_missing() {
    for reflection in [Reflection::V1, Reflection::V1alpha] {
        let options =
            Options { reflection, reflection_error: Some(tonic::Code::Unauthenticated), ..Options::default() };
        let error = fetch(&options.start().await).await.unwrap_err();
        assert_eq!(error.to_string(), "no reflection (UNAUTHENTICATED: not now)");
    }
}

#[tokio::test]
async fn a_version_that_is_missing_is_not_tried_first_again_after_the_other_was_busy() {
    let reflection_error = Some(tonic::Code::Unavailable);
    let backend = Options { reflection: Reflection::V1alpha, reflection_error, ..Options::default() }.start().await;
    let (mut order, mut calls) = (ReflectionOrder::default(), 0);
    for calls_so_far in [2, 3] {
        assert!(matches!(fetch_counting(&backend, &mut order, &mut calls).await, Err(FetchError::Busy(..))));
        assert_eq!(calls, calls_so_far);
    }
}

#[tokio::test]
async fn an_import_that_the_server_lacks_costs_nothing_unless_its_types_are_used() {
    let files = edited(&small_api("a", "x"), |file| file.dependency.push("gogoproto/gogo.proto".to_owned()));
    let file = files.iter().map(|file| FileDescriptorProto::decode(file.bytes.clone()).unwrap()).collect();
    let descriptors = FileDescriptorSet { file }.encode_to_vec().into();
    let schema = fetch(&Options { descriptors, ..Options::default() }.start().await).await.unwrap();
    assert_eq!(input_field(&schema, "/a.S/Do"), "x");
    assert_eq!(schema.problems(), [""; 0]);
}

#[tokio::test]
async fn files_that_share_a_name_are_both_served() {
    let merged = reflected([Schema::own(), small_api("a", "x"), small_api("b", "y")]).await;
    assert_eq!((input_field(&merged, "/a.S/Do"), input_field(&merged, "/b.S/Do")), ("x".into(), "y".into()));
    assert_eq!(merged.problems(), [""; 0]);
}

#[tokio::test]
async fn reflection_keeps_http_rules_and_hides_what_is_not_served() {
    let backend = fetch(&Backend::start().await).await.unwrap();
    let merged = reflected([Schema::own(), backend.only(|service| service == ECHO_SERVICE)]).await;
    assert_eq!(merged.services().collect::<Vec<_>>(), [ECHO_SERVICE]);
    assert_eq!(merged.method("/test.echo.v1.EchoService/Echo").unwrap().bindings.len(), 1);
}

#[tokio::test]
async fn types_are_found_whatever_their_files_are_called_and_import() {
    let edits: [fn(&mut FileDescriptorProto); 3] = [
        |file| file.dependency.clear(),
        |file| file.name = Some(format!("Protos/{}", file.name())),
        |file| file.service.iter_mut().for_each(|service| service.method[0].input_type = Some("M".to_owned())),
    ];
    for edit in edits {
        let schema = Schema::of_backend(edited(&small_api("a", "x"), edit), ["a.S".to_owned()]);
        assert_eq!(input_field(&schema, "/a.S/Do"), "x");
        assert!(
            schema
                .files
                .last()
                .unwrap()
                .imports()
                .iter()
                .any(|import| import == schema.files[0].name() || import.starts_with("Protos"))
        );
        assert_eq!(input_field(&reflected([schema]).await, "/a.S/Do"), "x");
    }
}

#[test]
fn a_fault_costs_only_the_methods_that_need_it() {
    let text = "syntax = 'proto3'; message Good { string x = 1; Good again = 2; }
                message Bad { string y = 1; Ring ring = 2; } message Ring { Bad bad = 1; } message Holder { Ring r = 1; }
                service S { rpc Fine(Good) returns (Good); rpc Hurt(Good) returns (Holder); }";
    let source = compile(&[("a.proto", text)]).unwrap();
    let check = |files, fault: &str| {
        let schema = Schema::of_backend(files, ["S".to_owned()]);
        assert_eq!(input_field(&schema, "/S/Fine"), "x");
        assert!(schema.method("/S/Hurt").unwrap().types.as_ref().err().unwrap().contains(fault), "{fault}");
        assert!(matches!(schema.problems()[..], [problem] if problem.starts_with("S has no JSON for Hurt, because")));
    };
    check(edited(&source, |file| file.message_type[1].field[0].type_name = Some(".Gone".into())), "the type Gone");
    check(edited(&source, |file| file.message_type[1].field[0].number = Some(2)), "is malformed");
    let with_other = |name: &str, text| {
        let other = compile(&[(name, &format!("syntax = 'proto3'; {text} service T {{}}"))]).unwrap();
        [&source.files[..], &other.files].concat()
    };
    check(
        with_other("b.proto", "message Bad { int32 y = 1; } message Good { string x = 1; Good again = 2; }"),
        "define Bad differently",
    );
}

#[test]
fn an_edition_is_read_unless_it_is_unknown() {
    let in_edition = |edition: u64| {
        let files = edited(&small_api("a", "x"), |file| file.syntax = Some("editions".to_owned()));
        let with_number = |file: File| {
            let mut bytes = file.bytes.to_vec();
            prost::encoding::uint64::encode(14, &edition, &mut bytes);
            File::decode(bytes.into()).unwrap()
        };
        Schema::of_backend(files.into_iter().map(with_number).collect(), ["a.S".to_owned()])
    };
    for edition in [1000, 1001] {
        assert!(
            in_edition(edition).method("/a.S/Do").unwrap().input().unwrap().get_field(1).unwrap().supports_presence()
        );
    }
    assert!(in_edition(1002).problems()[0].contains("an edition other than 2023 and 2024"));
}

#[test]
fn damaged_descriptors_never_panic() {
    let set = tidegate_test_backend::FILE_DESCRIPTOR_SET;
    let echo = File::decode_set(set.into()).unwrap().into_iter().find(|file| file.package() == "test.echo.v1").unwrap();
    let bare =
        FileDescriptorProto { source_code_info: None, dependency: Vec::new(), ..Message::decode(echo.bytes).unwrap() };
    let mut random = fastrand::Rng::with_seed(1);
    let mut outcomes = BTreeSet::new();
    for _ in 0..150 {
        let mut bytes = bare.encode_to_vec();
        let place = random.usize(..bytes.len());
        bytes[place] = random.u8(..20);
        let schema = File::decode(bytes.into()).map(|file| Schema::of_backend(vec![file], [ECHO_SERVICE.to_owned()]));
        outcomes.insert(schema.map(|schema| schema.problems().is_empty()).ok());
    }
    assert_eq!(outcomes.len(), 3);
}

#[test]
fn own_schema_is_whole_and_public() {
    let own = Schema::own();
    assert_eq!(own.problems(), [""; 0]);
    assert!(own.method("/grpc.health.v1.Health/Check").is_some() && own.method(reflection::PATHS[1]).is_some());
    assert!(own.files.iter().all(|file| !file.name().contains("internal")));
}

#[test]
fn protos_from_windows_compile_with_no_import_paths() {
    let text = "\u{feff}syntax = 'proto3';\r\nimport 'google/api/annotations.proto';\r\nimport 'google/rpc/status.proto';\r\n\
        service S { rpc Do(google.rpc.Status) returns (google.rpc.Status) { option (google.api.http) = {\r\n\
        get: '/a/{code}' additional_bindings { get: '/b/{cod}' } }; } }";
    let schema = compile(&[("a.proto", text)]).unwrap();
    assert_eq!(schema.method("/S/Do").unwrap().bindings.len(), 1);
    assert!(matches!(schema.problems()[..], [problem] if problem.contains("/S/Do") && problem.contains("\"cod\"")));
}

#[test]
fn bad_files_are_named() {
    assert!(compile(&[("a.proto", "syntax = 'proto3';\n\nmessage {")]).unwrap_err().starts_with("a.proto:3:"));
    assert!(compile(&[("a.proto", "import 'b.proto';")]).unwrap_err().contains("b.proto"));
    assert!(compile(&[("a.proto", "message M {}")]).unwrap_err().contains("no service"));
    let edition = compile(&[("a b.proto", "// Hello.\nedition = '2023';")]).unwrap_err();
    assert!(edition.contains("protoc --include_imports") && edition.ends_with(" 'a b.proto'"), "{edition}");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "syntax = 'proto3';").unwrap();
    assert!(Schema::from_descriptor_set(file.path()).unwrap_err().to_string().contains("not a descriptor set"));
    fs::write(&file, tidegate_test_backend::FILE_DESCRIPTOR_SET).unwrap();
    assert_eq!(Schema::from_descriptor_set(file.path()).unwrap().services().count(), 2);
}

#[tokio::test]
async fn a_closed_service_is_cut_from_a_shared_file_and_its_own_files_are_not_served() {
    let shared = "syntax = 'proto3'; package p; message M {}\n\
                  // Secret comment.\nservice Secret { rpc Do(M) returns (M); }\n\
                  // Shown comment.\nservice Shown { rpc Do(M) returns (M); }";
    let alone = "syntax = 'proto3'; package p; import 'shared.proto'; import 'types.proto';\n\
                 service Alone { rpc Do(T) returns (M); }";
    let types = "syntax = 'proto3'; package p; message T {}";
    let schema = compile(&[("shared.proto", shared), ("alone.proto", alone), ("types.proto", types)]).unwrap();
    let (published, closed) = (Schemas::default(), ["p.Secret", "p.Alone"].map(str::to_owned).into());
    published.publish(Publication { schemas: vec![Arc::new(schema)], closed, ..Publication::default() });

    let snapshot = published.discovered().await;
    assert_eq!(snapshot.services().collect::<Vec<_>>(), ["p.Shown"]);
    let mut symbols: Vec<_> = snapshot.merged().symbols.keys().filter(|name| name.starts_with("p.")).collect();
    symbols.sort();
    assert_eq!(symbols, ["p.M", "p.Shown", "p.Shown.Do"]);
    let bytes = snapshot.merged().with_imports("shared.proto", &mut <_>::default()).unwrap().remove(0);
    assert!(!String::from_utf8_lossy(&bytes).contains("Secret"));
    let locations = FileDescriptorProto::decode(bytes).unwrap().source_code_info.unwrap().location;
    assert!(locations.iter().any(|at| at.path == [6, 0] && at.leading_comments().contains("Shown comment")));
}

#[tokio::test]
async fn an_early_call_waits_for_the_first_discovery() {
    let schemas = Schemas::default();
    schemas.publish(Publication { discovering: true, ..Publication::default() });
    let mut early = std::pin::pin!(schemas.when(|snapshot| snapshot.method("/a.S/Do").is_some()));
    assert!(futures_util::poll!(&mut early).is_pending());
    schemas.publish(Publication {
        schemas: vec![Arc::new(small_api("a", "x"))],
        discovering: true,
        ..Publication::default()
    });
    assert!(futures_util::poll!(&mut early).is_ready());
}

#[test]
fn a_closed_service_takes_its_own_types_out_of_a_file_that_it_shares() {
    let api = "syntax = 'proto3'; package p;
        message Secret { Level level = 1; Shared shared = 2; message Inner {} }
        enum Level { TOP = 0; }
        // Stays.
        message Shared {}
        service Admin { rpc Do(Secret) returns (Shared); }
        service Open { rpc Do(Shared) returns (Shared); }";
    let schemas = Schemas::default();
    let (schema, closed) = (Arc::new(compile(&[("api.proto", api)]).unwrap()), ["p.Admin".to_owned()].into());
    schemas.publish(Publication { schemas: vec![schema], closed, ..Publication::default() });
    let snapshot = schemas.current();
    let files = snapshot.merged().with_imports("api.proto", &mut Default::default()).unwrap();
    let file = FileDescriptorProto::decode(files[0].clone()).unwrap();
    assert_eq!(Vec::from_iter(file.message_type.iter().map(|it| it.name())), ["Shared"]);
    assert_eq!((file.enum_type.len(), file.service.len()), (0, 1));
    let commented = file.source_code_info.unwrap().location.into_iter().find(|it| it.leading_comments.is_some());
    assert_eq!(commented.unwrap().path, [4, 0]);
    let hidden = snapshot.hidden_types("/p.Open/Do");
    assert_eq!(["p.Secret", "p.Secret.Inner", "p.Shared"].map(|name| hidden.contains(name)), [true, true, false]);
}

#[test]
fn a_closed_services_types_go_at_any_depth() {
    let api = "syntax = 'proto2'; package p;
        message Order {
            // Hush.
            message Fraud { optional Score score = 1; enum Score { HIGH = 1; } }
            // Stays.
            message Line { message Margin {} message Unused {} }
            extend Ledger { optional int32 bribe = 100; }
            repeated Line lines = 1; map<string, Ledger.Currency> paid = 2;
        }
        // Hush.
        message Ledger {
            // Hush.
            optional Order.Fraud fraud = 1;
            map<string, Order.Line.Margin> margins = 2; extensions 100;
            // Stays.
            enum Currency { EUR = 0; }
        }
        service Admin { rpc Do(Ledger) returns (Order); }
        service Open { rpc Do(Order) returns (Order); }";
    let schemas = Schemas::default();
    let (schema, closed) = (Arc::new(compile(&[("api.proto", api)]).unwrap()), ["p.Admin".to_owned()].into());
    schemas.publish(Publication { schemas: vec![schema], closed, ..Publication::default() });
    let served = schemas.current().merged().with_imports("api.proto", &mut Default::default()).unwrap().remove(0);
    let text = String::from_utf8_lossy(&served).to_lowercase();
    assert!(["hush", "fraud", "score", "margin", "bribe"].iter().all(|word| !text.contains(word)), "{text}");

    let mut pool = prost_reflect::DescriptorPool::new();
    pool.decode_file_descriptor_proto(served).unwrap();
    let mut left = Vec::from_iter(pool.all_messages().map(|it| it.full_name().to_owned()));
    left.sort();
    assert_eq!(left, ["p.Ledger", "p.Order", "p.Order.Line", "p.Order.Line.Unused", "p.Order.PaidEntry"]);
    let source = pool.file_descriptor_protos().next().unwrap().source_code_info.clone().unwrap();
    let commented = source.location.into_iter().filter(|it| it.leading_comments.is_some()).map(|it| it.path);
    assert_eq!(Vec::from_iter(commented), [[4, 0, 3, 0], [4, 1, 4, 0]]);
    let hidden = schemas.current().hidden_types("/p.Open/Do");
    assert_eq!(["p.Order.Fraud", "p.Ledger", "p.Order.Line"].map(|name| hidden.contains(name)), [true, true, false]);
}

#[test]
fn a_field_is_redacted_if_its_option_is_not_defined() {
    let levels = "syntax = 'proto3'; enum Level { OPEN = 0; }";
    let options = "syntax = 'proto3'; import 'levels.proto'; import 'google/protobuf/descriptor.proto';
        extend google.protobuf.FieldOptions { Level level = 50001; string registered = 1071; }";
    let api = "syntax = 'proto3'; import 'options.proto'; service S { rpc Do(M) returns (M); }
        message M { string own = 1 [(level) = OPEN]; string checked = 2 [(registered) = 'x']; }";
    let whole = compile(&[("levels.proto", levels), ("options.proto", options), ("api.proto", api)]).unwrap();
    for (left_out, is_hidden) in [("", false), ("levels.proto", true), ("options.proto", true)] {
        let files = whole.files.iter().filter(|file| file.name() != left_out).cloned().collect();
        let schema = Schema::of_backend(files, ["S".to_owned()]);
        let fields = schema.method("/S/Do").unwrap().input().unwrap().fields();
        assert_eq!(Vec::from_iter(fields.map(|it| link::is_redacted(&it.options()))), [is_hidden, false], "{left_out}");
    }
}

#[test]
fn a_closed_services_types_go_whatever_else_their_file_has() {
    let api = "syntax = 'proto2'; package p; import 'google/protobuf/descriptor.proto'; import 'lost.proto';
        message Secret { extensions 100; } message Extra {} message Rule {} message Broken { optional Lost lost = 1; }
        message Ask { optional Broken broken = 1; }
        extend Secret { optional Extra extra = 100; }
        extend google.protobuf.FieldOptions { optional Rule rule = 50001; }
        service Admin { rpc Do(Secret) returns (Broken); }
        service Open { rpc Do(Ask) returns (Ask); }";
    let whole =
        compile(&[("lost.proto", "syntax = 'proto2'; package p; message Lost {}"), ("api.proto", api)]).unwrap();
    let files = whole.files.iter().filter(|file| file.name() != "lost.proto").cloned().collect();
    let schema = Arc::new(Schema::of_backend(files, whole.services().map(str::to_owned)));
    assert!(schema.method("/p.Open/Do").unwrap().types.is_err());
    let schemas = Schemas::default();
    schemas.publish(Publication {
        schemas: vec![schema],
        closed: ["p.Admin".to_owned()].into(),
        ..Publication::default()
    });
    let files = schemas.current().merged().with_imports("api.proto", &mut Default::default()).unwrap();
    let file = FileDescriptorProto::decode(files[0].clone()).unwrap();
    assert_eq!(Vec::from_iter(file.message_type.iter().map(|it| it.name())), ["Rule", "Broken", "Ask"]);
    assert_eq!(Vec::from_iter(file.extension.iter().map(|it| it.name())), ["rule"]);
    let hidden = schemas.current().hidden_types("/p.Open/Do");
    assert_eq!(["p.extra", "p.Extra", "p.Rule"].map(|name| hidden.contains(name)), [true, true, false]);
}

#[test]
fn a_revision_changes_only_with_its_methods_types_and_is_the_same_once_stored() {
    let method = |types: &str| {
        let api = format!(
            "syntax = 'proto2'; import 'google/protobuf/any.proto'; service S {{ rpc Do(M) returns (M); }} {types}"
        );
        compile(&[("api.proto", &api)]).unwrap().method("/S/Do").unwrap().clone()
    };
    let plain = "enum E { A = 1; } message M { optional E e = 1 [debug_redact = true]; extensions 9; }";
    let open = "message M { optional google.protobuf.Any any = 1; }";
    let revision = |types: &str, more: &str| method(&format!("{types} {more}")).revision();
    assert_eq!(revision(plain, ""), revision("message Other {} // A comment.\n", plain));
    assert_ne!(revision(plain, ""), revision(&plain.replace("A = 1", "A = 2"), ""));
    assert_ne!(revision(plain, ""), revision(plain, "extend M { optional bool more = 9; }"));
    assert_ne!(revision(open, ""), revision(open, "message Other {}"));

    for own in [
        method(&format!("{plain} extend M {{ optional bool more = 9; }}")),
        method(&format!("{open} message Other {{}}")),
    ] {
        let stored = Schema::from_packed_revision(&own.packed_revision()).unwrap();
        assert_eq!(stored.method("/S/Do").unwrap().revision(), own.revision());
    }
}

#[tokio::test]
async fn a_schema_is_extended_by_asking_for_the_new_type_alone_unless_that_shows_another_release() {
    let release = |field: &str| {
        let api = "syntax = 'proto3'; import 'types.proto'; service S { rpc Do(M) returns (M); }";
        let types = format!("syntax = 'proto3'; message M {{ string {field} = 1; }}");
        let late = "syntax = 'proto3'; import 'types.proto'; message Late { M m = 1; }";
        compile(&[("api.proto", api), ("types.proto", &types), ("late.proto", late)]).unwrap()
    };
    let whole = release("a");
    let without_late = whole.files.iter().filter(|file| file.name() != "late.proto").cloned().collect();
    let (base, wanted) = (Schema::of_backend(without_late, ["S".to_owned()]), ["Late".to_owned()].into());
    for (server, expected) in [(whole.clone(), Some(whole.clone())), (release("b"), None)] {
        let (published, questions) = (Schemas::default(), Arc::new(AtomicUsize::new(0)));
        published.publish(Publication { schemas: vec![server.into()], ..Publication::default() });
        let answer = |request: Request<Body>| {
            let questions = questions.clone();
            let count = move |frame| (questions.fetch_add(1, Relaxed), frame).1;
            reflection::answer(published.clone(), request.map(|body| Body::new(body.map_frame(count))))
                .map(Ok::<_, Infallible>)
        };
        let extended =
            base.extended(service_fn(answer), &ReflectionOrder::default(), &wanted, &Linker::default()).await;
        assert_eq!((extended.unwrap(), questions.load(Relaxed)), (expected, 1));
    }
    assert!(whole.extends(&base) && !base.extends(&whole) && !release("b").extends(&base));
}

#[test]
fn a_conflict_in_any_type_concerns_the_methods_with_an_any_and_those_that_use_it() {
    let schema = |types: &str| {
        let api = format!(
            "syntax = 'proto3'; import 'google/protobuf/any.proto'; message Open {{ google.protobuf.Any any = 1; }}
             message Plain {{}} {types}
             service S {{ rpc A(Plain) returns (Open); rpc B(Plain) returns (Plain); rpc C(Held) returns (Plain); }}"
        );
        compile(&[("api.proto", &api)]).unwrap()
    };
    let old = schema("message Held { string a = 1; } message Other {}");
    let (all, lacks_some) = (Compatibility::Full, Compatibility::Partial);
    for (types, verdict, conflicts) in [
        ("message Held { string a = 1; } message Other {} message New {}", all, vec![]),
        ("message Held { string a = 1; }", lacks_some, vec![]),
        ("message Held { string a = 2; }", Compatibility::Conflict("Held.a".into()), vec!["/S/A", "/S/C"]),
    ] {
        let new = schema(types);
        assert_eq!(Vec::from_iter(old.conflicts_with(&new).map(|(path, _)| path)), conflicts);
        assert_eq!(old.method("/S/A").unwrap().read_by(new.method("/S/A").unwrap()), verdict);
        // Each method's own pass over the types is what makes a large schema slow.
        let has_been_compared = old.method("/S/B").unwrap().types.as_ref().unwrap().revision.get().is_some();
        assert_eq!(has_been_compared, !conflicts.is_empty());
    }
}
