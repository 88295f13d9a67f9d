//! Owners, ACLs and permissions on a hierarchical account.

use lakemount::error::ErrorKind::*;
use serde_json::{Value, json};

use crate::fixture::*;

const SHARED: &str = "user::rw-,user:colleague:r--,group::---,mask::r--,other::---";
const PLAIN: &str = "user::rw-,group::r--,other::---";
const OPEN_FOLDER: &str = "user::rwx,group::r-x,other::r-x,default:user::rwx,default:group::r-x,default:other::r-x";

async fn set_access(f: &Fixture, key: &str, headers: &[(&str, &str)]) {
    f.outside("PATCH", key, "action=setAccessControl", headers, b"").await;
}

async fn access(f: &Fixture, key: &str, name: &str) -> String {
    f.header(key, "action=getAccessControl", name).await.unwrap()
}

#[tokio::test]
async fn an_edit_or_a_copy_keeps_owner_and_acl() {
    // The second is as a new file would be anywhere but in this folder, which must not open it up.
    for (acl, owner) in [(SHARED, "someone"), (PLAIN, "$superuser")] {
        let f = Fixture::lake().await;
        let old = f.put("d/f", b"first").await;
        set_access(&f, "d", &[("x-ms-acl", OPEN_FOLDER)]).await;
        set_access(&f, "d/f", &[("x-ms-acl", acl), ("x-ms-owner", owner), ("x-ms-group", owner)]).await;
        f.control("script", json!({ "fault": "lost_reply", "operation": "RenamePath" }));
        let put = f.try_put("d/f", Some(&old), b"second").await.unwrap();
        let upload = f.store.upload("d/f", Some(&put), true).await.unwrap();
        let blocks =
            [upload.stage_copy(pin("d/f", &put), 0..6).await.unwrap(), upload.stage("!".into()).await.unwrap()];
        let edited = upload.commit(&blocks, change("d/f", Some(&put), &put.details)).await.unwrap();
        f.store.copy(pin("d/f", &edited), change("d/g", None, &edited.details)).await.unwrap();
        assert_fails(f.try_put("d/f", Some(&old), b"stale").await, Changed);
        for key in ["d/f", "d/g"] {
            assert_eq!(f.get(key).await, b"second!");
            let kept = [
                access(&f, key, "x-ms-acl").await,
                access(&f, key, "x-ms-owner").await,
                access(&f, key, "x-ms-group").await,
            ];
            assert_eq!(kept, [acl, owner, owner]);
        }
        let listing = f.outside("GET", "", "restype=container&comp=list", &[], b"").await.into_body();
        assert_eq!(listing.matches("<Name>").count(), 3, "{listing}");
    }
}

#[tokio::test]
async fn an_ordinary_file_is_overwritten_in_place() {
    for f in [Fixture::lake().await, Fixture::lake_by_token().await] {
        for key in ["f", "d/f"] {
            f.try_put(key, Some(&f.put(key, b"first").await), b"second").await.unwrap();
        }
        assert_eq!(f.control("counters", Value::Null)["requests"].get("RenamePath"), None);
    }
}

#[tokio::test]
async fn someone_who_cannot_give_a_file_away_still_keeps_its_acl() {
    let f = Fixture::lake_by_token().await;
    let old = f.put("f", b"first").await;
    set_access(&f, "f", &[("x-ms-acl", SHARED), ("x-ms-owner", "someone")]).await;
    f.try_put("f", Some(&old), b"second").await.unwrap();
    assert_eq!([access(&f, "f", "x-ms-acl").await, access(&f, "f", "x-ms-owner").await], [SHARED, "app"]);
}

#[tokio::test]
async fn a_mode_changes_real_permissions_only_when_asked() {
    let f = Fixture::lake().await;
    let open = details(&[("permissions", "0777")], &[]);
    f.store.put(change("f", None, &open), "x".into()).await.unwrap();
    assert_eq!(access(&f, "f", "x-ms-permissions").await, "rw-r-----");

    let f = f.with_settings(&[("lakemount.real-permissions", "true")]).await;
    let old = f.stat("f").await;
    assert_eq!(old.details.metadata["permissions"], "0640");
    let new = f.store.set_metadata(change("f", Some(&old), &details(&[("permissions", "0604")], &[]))).await.unwrap();
    f.try_put("f", Some(&new), b"y").await.unwrap();
    f.store.create_folder(change("d", None, &open)).await.unwrap();
    assert_eq!(access(&f, "f", "x-ms-permissions").await, "rw----r--");
    let listed = f
        .list("", false, None)
        .await
        .into_iter()
        .map(|entry| entry.object.unwrap().details.metadata["permissions"].clone());
    assert_eq!(listed.collect::<Vec<_>>(), ["0777", "0604"]);
}

#[tokio::test]
async fn metadata_that_a_listing_left_out_is_not_wiped() {
    let f = Fixture::lake().await;
    let mut listed = f.store.create_folder(change("d", None, &details(&[("team", "ops")], &[]))).await.unwrap();
    listed.details = Default::default();
    f.store.set_metadata(change("d", Some(&listed), &details(&[("a", "b")], &[]))).await.unwrap();
    assert_eq!(f.stat("d").await.details, details(&[("a", "b"), ("team", "ops")], &[]));
}
