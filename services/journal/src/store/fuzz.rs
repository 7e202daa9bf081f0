//! Recovery, on files that a fuzzer has made.

use super::log::recovery::recover;
use super::log::{DIRECTORY, MARK, file_name};
use crate::disk::Damage;
use crate::disk::forgetful::Forgetful;

/// It changes nothing, and gives a log with no hole or else names the damage.
pub(crate) fn recovery(mark: &[u8], files: &[Vec<u8>]) {
    let disk = Forgetful::new();
    let volume = disk.volume();
    volume.create_directory(DIRECTORY).expect("the disk has room");
    let files = (1..).map(file_name).zip(files.iter().map(Vec::as_slice));
    for (name, bytes) in files.chain([(MARK.to_owned(), mark)]) {
        volume.open_to_write(&name).and_then(|file| file.write_at(bytes, 0)).expect("the disk has room");
    }
    let steps = disk.steps();
    match recover(&volume) {
        Ok(recovered) => {
            let index = recovered.index;
            if let (Some(first), Some(last)) = (index.first(), index.last()) {
                assert_eq!(first.index.checked_sub(1), index.purged.map(|purged| purged.index));
                assert_eq!(last.index - first.index, index.len() as u64 - 1);
            }
        }
        Err(error) => assert!(Damage::of(&error).is_some(), "{error}"),
    }
    assert_eq!(disk.steps(), steps);
}
