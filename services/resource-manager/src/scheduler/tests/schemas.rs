//! Saved schemas and revisions.

use tidegate_proto::internal::calls::v1::SavedSchema;

use super::rig::Rig;

#[test]
fn new_revisions_displace_only_those_that_are_out_of_use() {
    let (mut rig, revision) = (Rig::small(), SavedSchema::source_of_revision);
    let sources = ["10.0.0.1:50051".to_owned()].into_iter().chain([1, 2, 3, 4, 1, 5].map(revision));
    for source in sources {
        rig.scheduler.save_schema(SavedSchema { source, files: vec![0; 7 << 20].into(), ..SavedSchema::default() });
        rig.settle();
    }
    let kept = Vec::from_iter(rig.scheduler.state.schemas.iter().map(|schema| schema.source.clone()));
    assert_eq!(kept, ["10.0.0.1:50051".to_owned(), revision(3), revision(4), revision(1), revision(5)]);
}
