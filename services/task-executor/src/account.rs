//! The user that commands run as, when that is not the executor's.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use nix::unistd::{Gid, Uid, User, setgid, setuid};

const READ: u32 = 0o4;
const SEARCH: u32 = 0o1;

/// A user other than root, given as a name, a number, or `UID:GID` if the system does not know it.
#[derive(Clone, Debug)]
pub struct Account {
    given: String,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    home: Option<PathBuf>,
}

impl FromStr for Account {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let given = text.to_owned();
        let numbers = text.split_once(':').and_then(|(uid, gid)| Some((uid.parse().ok()?, gid.parse().ok()?)));
        let account = if let Some((uid, gid)) = numbers {
            let gid = Gid::from_raw(gid);
            Self { given, uid: Uid::from_raw(uid), gid, groups: vec![gid], home: None }
        } else {
            let found = text.parse().map_or_else(|_| User::from_name(text), |uid| User::from_uid(Uid::from_raw(uid)));
            let user = found.ok().flatten().ok_or("there is no such user; give a user's name, or UID:GID")?;
            let groups = groups::of(&user).map_err(|error| format!("cannot list the user's groups: {error}"))?;
            Self { given, uid: user.uid, gid: user.gid, groups, home: Some(user.dir) }
        };
        if account.uid.is_root() {
            return Err("root can read every secret; give another user".to_owned());
        }
        Ok(account)
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.given)
    }
}

impl Account {
    /// Whether the modes and ACLs of a file, and of the directories above it, let this user at its contents.
    pub fn can_read(&self, path: &Path) -> bool {
        let allows = |path: &Path, bit: u32| {
            fs::metadata(path).is_ok_and(|file| {
                let shift = if self.groups.contains(&Gid::from_raw(file.gid())) { 3 } else { 0 };
                // An owner can change the mode.
                file.uid() == self.uid.as_raw()
                    || (file.mode() >> shift) & bit != 0
                    || self.is_granted(path, (file.mode() >> 3) & bit)
            })
        };
        let Ok(path) = fs::canonicalize(path) else { return false };
        let own_bits = if path.is_dir() { READ | SEARCH } else { READ };
        allows(&path, own_bits) && path.ancestors().skip(1).all(|directory| allows(directory, SEARCH))
    }

    /// Whether a POSIX ACL on `path` names this user or one of its groups, with any of `bits`. The group bits of such a
    /// file's mode are the ACL's mask, which the caller applies.
    fn is_granted(&self, path: &Path, bits: u32) -> bool {
        const NAMED_USER: u16 = 0x02;
        const NAMED_GROUP: u16 = 0x08;
        // Linux stores a version of 4 bytes, and then 8 for each entry.
        let mut acl = vec![0; 64 << 10];
        let length = rustix::fs::getxattr(path, "system.posix_acl_access", &mut acl[..]).unwrap_or(0);
        acl.get(4..length).unwrap_or_default().chunks_exact(8).any(|entry| {
            let id = u32::from_le_bytes([entry[4], entry[5], entry[6], entry[7]]);
            let names_user = match u16::from_le_bytes([entry[0], entry[1]]) {
                NAMED_USER => id == self.uid.as_raw(),
                NAMED_GROUP => self.groups.contains(&Gid::from_raw(id)),
                _ => false,
            };
            names_user && u32::from(entry[2]) & bits != 0
        })
    }

    pub(crate) fn uid(&self) -> Uid {
        self.uid
    }

    /// For commands that name none. The executor's data directory is closed to them.
    pub(crate) fn working_directory(&self) -> PathBuf {
        let is_theirs = |home: &PathBuf| fs::metadata(home).is_ok_and(|home| home.uid() == self.uid.as_raw());
        self.home.clone().filter(is_theirs).unwrap_or_else(|| "/tmp".into())
    }

    /// Makes this process the user's, for good.
    pub(crate) fn assume(&self) -> io::Result<()> {
        groups::set(&self.groups)?;
        setgid(self.gid)?;
        setuid(self.uid)?;
        // Otherwise a command could trace its keeper, and speak to the executor in its name.
        #[cfg(target_os = "linux")]
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod groups {
    use super::*;

    pub(super) fn of(user: &User) -> io::Result<Vec<Gid>> {
        Ok(nix::unistd::getgrouplist(&std::ffi::CString::new(user.name.as_str())?, user.gid)?)
    }

    pub(super) fn set(groups: &[Gid]) -> io::Result<()> {
        Ok(nix::unistd::setgroups(groups)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod groups {
    use super::*;

    pub(super) fn of(user: &User) -> io::Result<Vec<Gid>> {
        Ok(vec![user.gid])
    }

    pub(super) fn set(_: &[Gid]) -> io::Result<()> {
        Err(io::Error::other("--run-as needs Linux"))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn root_and_strangers_are_refused() {
        for (text, cause) in [("root", "root can"), ("0", "root can"), ("0:7", "root can"), ("no one", "no such")] {
            assert!(text.parse::<Account>().unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_file_is_readable_only_through_open_directories() {
        let account: Account = "54321:54321".parse().unwrap();
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let file = directory.path().join("token");
        fs::write(&file, "").unwrap();
        for (outer, inner, readable) in [(0o755, 0o644, true), (0o755, 0o640, false), (0o700, 0o644, false)] {
            fs::set_permissions(directory.path(), fs::Permissions::from_mode(outer)).unwrap();
            fs::set_permissions(&file, fs::Permissions::from_mode(inner)).unwrap();
            assert_eq!(account.can_read(&file), readable, "{outer:o} {inner:o}");
        }
    }
}
