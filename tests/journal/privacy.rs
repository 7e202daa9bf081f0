//! Files that hold users' data are for their owner alone.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tidegate_test_harness::{TOKEN, within_patience};

use crate::support::*;

/// All at or below `path` that anyone but its owner may use.
fn exposed(path: &Path) -> Vec<PathBuf> {
    let below = fs::read_dir(path).into_iter().flatten().flat_map(|entry| exposed(&entry.unwrap().path()));
    let is_exposed = fs::metadata(path).unwrap().permissions().mode() & 0o077 != 0;
    below.chain(is_exposed.then(|| path.to_owned())).collect()
}

#[tokio::test]
async fn a_backup_is_private_whatever_file_it_goes_to() {
    let site = site();
    let up = site.up(&[]).await;
    printed(run(&site, Some(&up), "append j --create secret", b"").await);
    let [redirected, _] = ["redirected", "replaced"].map(|name| {
        let file = File::create(site.path(name)).unwrap();
        file.set_permissions(Permissions::from_mode(0o644)).unwrap();
        file
    });
    let mut backup = site.client(&up, &["journal", "backup", "-"]).stdout(redirected).spawn().unwrap();
    assert!(within_patience("a backup", backup.wait()).await.unwrap().success());
    for name in ["replaced", "new"] {
        printed(run(&site, Some(&up), &format!("backup {name}"), b"").await);
    }
    for name in ["redirected", "replaced", "new"] {
        assert_eq!(exposed(&site.directory().join(name)), [] as [PathBuf; 0]);
        assert!(printed(run(&site, None, &format!("verify {name}"), b"").await).starts_with("no damage"));
    }
    let whole = fs::read(site.path("new")).unwrap();
    assert_fails(run(&site, None, "verify -", &whole[..whole.len() - 1]).await, "stdin is damaged");
}

#[tokio::test]
async fn all_in_a_data_directory_is_private_whatever_the_umask() {
    let site = site();
    let under_no_umask = |words: &str| {
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-c", &format!("umask 0; exec \"$0\" {words}"), env!("CARGO_BIN_EXE_tidegate")]);
        shell.current_dir(site.directory()).env("TIDEGATE_TOKEN", TOKEN);
        shell
    };
    let address = site.address();
    let mut up = site.start(under_no_umask(&format!("up --listen {address} --data-dir up")), &address).await;
    assert_eq!(site.stdout(&up, &["run", "--", "echo", "secret"]).await, "secret\n");
    printed(run(&site, Some(&up), "backup backup", b"").await);
    assert!(up.stop().await.success());
    printed(under_no_umask("journal restore backup --data-dir restored").output().await.unwrap());
    for name in ["up", "restored"] {
        assert_eq!(exposed(&site.directory().join(name)), [] as [PathBuf; 0]);
    }
}
