//! What is particular to Azure's blobs, against both services that have them.

use lakemount::error::ErrorKind::*;
use lakemount::store::{ObjectKind, RequestCounts, Tier};

use crate::fixture::*;

const BLOCK_BLOB: (&str, &str) = ("x-ms-blob-type", "BlockBlob");
/// Of `data`.
const MD5: &str = "jXd/OF09/siBXSD3SWAm3A==";

pub async fn tags_tier_and_hash_survive(f: Fixture) {
    let headers =
        [BLOCK_BLOB, ("x-ms-tags", "k%201=a%2Bb&z="), ("x-ms-access-tier", "Cool"), ("x-ms-blob-content-md5", MD5)];
    f.outside("PUT", "f", "", &headers, b"data").await;
    let check = async |key: &str, keeps_hash: bool| {
        let tags = f.outside("GET", key, "comp=tags", &[], b"").await.into_body();
        assert!(tags.contains("<Key>k 1</Key><Value>a+b</Value>") && tags.contains("<Key>z</Key>"), "{key}: {tags}");
        assert_eq!(f.header(key, "", "content-md5").await.as_deref() == Some(MD5), keeps_hash, "{key}");
        let object = f.stat(key).await;
        assert_eq!(
            (object.details.tier, object.details.own_tier, object.details.has_tags),
            (Tier::Cool, true, true),
            "{key}"
        );
        object
    };
    let old = check("f", true).await;
    assert_eq!(f.list("", false, None).await[0].object.as_ref().unwrap().details, old.details);
    f.store.set_metadata(change("f", Some(&old), &details(&[("a", "b")], &[]))).await.unwrap();
    let old = check("f", true).await;

    let mut retyped = old.details.clone();
    std::sync::Arc::make_mut(&mut retyped).headers.insert("content-type".into(), "a/b".into());
    for (key, details) in [("at once", &old.details), ("in blocks", &retyped)] {
        f.store.copy(pin("f", &old), change(key, None, details)).await.unwrap();
        check(key, true).await;
    }
    let upload = f.store.upload("f", Some(&old), true).await.unwrap();
    let blocks = [upload.stage("other".into()).await.unwrap()];
    upload.commit(&blocks, change("f", Some(&old), &old.details)).await.unwrap();
    f.try_put("f", Some(&check("f", false).await), b"third").await.unwrap();
    check("f", false).await;
}

pub async fn abandoned_blocks_do_not_fail_an_upload(f: Fixture) {
    for (key, id) in [("short", "MA%3D%3D"), ("long", &"QUJD".repeat(12))] {
        f.outside("PUT", key, &format!("comp=block&blockid={id}"), &[], b"left").await;
        let upload = f.store.upload(key, None, true).await.unwrap();
        let staged = futures_util::future::try_join_all((0..8).map(|n| upload.stage(vec![n].into()))).await.unwrap();
        upload.commit(&staged, change(key, None, &Default::default())).await.unwrap();
        assert_eq!(f.get(key).await, [0, 1, 2, 3, 4, 5, 6, 7]);
    }
    for key in ["put", "empty", "copied"] {
        f.outside("PUT", key, "comp=block&blockid=MA%3D%3D", &[], b"left").await;
    }
    let (put, _) = (f.put("put", b"data").await, f.put("empty", b"").await);
    f.store.copy(pin("put", &put), change("copied", None, &put.details)).await.unwrap();
    assert_eq!((f.get("copied").await, f.get("empty").await), (b"data".to_vec(), vec![]));
}

pub async fn other_types_of_blob_keep_their_type(f: Fixture) {
    f.outside("PUT", "log", "", &[("x-ms-blob-type", "AppendBlob")], b"").await;
    f.outside("PUT", "disk", "", &[("x-ms-blob-type", "PageBlob"), ("x-ms-blob-content-length", "512")], b"").await;
    let empty = f.stat("log").await;
    let log = f.store.append(pin("log", &empty), "one".into()).await.unwrap();
    let log = f.store.append(pin("log", &log), "two".into()).await.unwrap();
    assert_fails(f.store.append(pin("log", &empty), "one".into()).await, Changed);
    assert_eq!((f.get("log").await, f.get("disk").await), (b"onetwo".to_vec(), vec![0; 512]));

    for (key, object, kind) in [("log", log, ObjectKind::Append), ("disk", f.stat("disk").await, ObjectKind::Page)] {
        assert_fails(f.try_put(key, Some(&object), b"x").await, NotPermitted);
        assert_fails(f.store.upload(key, Some(&object), false).await, NotPermitted);
        assert_fails(f.store.copy(pin(key, &object), change("copy", None, &object.details)).await, NotPermitted);
        assert_eq!((object.kind, f.stat(key).await.kind), (kind, kind));
    }
}

pub async fn held_blobs_say_what_holds_them(f: Fixture) {
    let (leased, snapped) = (f.put("leased", b"x").await, f.put("snapped", b"x").await);
    let id = "11111111-1111-1111-1111-111111111111";
    let lease = [("x-ms-lease-action", "acquire"), ("x-ms-lease-duration", "-1"), ("x-ms-proposed-lease-id", id)];
    f.outside("PUT", "leased", "comp=lease", &lease, b"").await;
    assert!(assert_fails(f.try_put("leased", Some(&leased), b"y").await, Busy).contains("request id"));
    assert_eq!(f.get("leased").await, b"x");

    f.outside("PUT", "snapped", "comp=snapshot", &[], b"").await;
    let [first, second] =
        f.store.delete_many(&[pin("leased", &leased), pin("snapped", &snapped)]).await.try_into().unwrap();
    assert_fails(first, Busy);
    assert!(assert_fails(second, NotPermitted).contains("snapshots"));

    f.put("cold", b"x").await;
    f.outside("PUT", "cold", "comp=tier", &[("x-ms-access-tier", "Archive")], b"").await;
    let cold = f.stat("cold").await;
    assert!(assert_fails(f.store.read(pin("cold", &cold), 0, &mut [0]).await, Archived).contains("rehydrate"));
    assert_fails(f.try_put("cold", Some(&cold), b"y").await, Archived);
    assert_fails(f.store.copy(pin("cold", &cold), change("warm", None, &cold.details)).await, Archived);
    f.store.delete(pin("cold", &cold)).await.unwrap();
}

pub async fn hot_paths_cost_one_request(f: Fixture) {
    let total = |counts: RequestCounts| counts.reads + counts.writes + counts.lists + counts.deletes + counts.other;
    let mut last = total(f.store.requests());
    assert!(last <= 2, "connecting took {last} requests");
    let mut spent = || {
        let now = total(f.store.requests());
        now - std::mem::replace(&mut last, now)
    };
    let a = f.put("a", b"x").await;
    assert_eq!(spent(), 1);
    let a = f.try_put("a", Some(&a), b"y").await.unwrap();
    assert_eq!(spent(), 1);
    f.get("a").await;
    assert_eq!(spent(), 2);
    let b = f.store.copy(pin("a", &a), change("b", None, &a.details)).await.unwrap();
    assert_eq!(spent(), 1);
    let upload = f.store.upload("c", None, true).await.unwrap();
    assert_eq!(spent(), 0);
    let c = upload.commit(&[upload.stage("z".into()).await.unwrap()], change("c", None, &a.details)).await.unwrap();
    assert_eq!(spent(), 2);
    assert!(f.store.delete_many(&[pin("a", &a), pin("b", &b), pin("c", &c)]).await.iter().all(Result::is_ok));
    assert_eq!(spent(), 1);
    assert_eq!(f.keys("", true, None).await, [""; 0]);
    assert_eq!(spent(), 1);
}

pub async fn odd_keys_are_listed_and_deleted(f: Fixture) {
    f.outside("PUT", "a//b", "", &[BLOCK_BLOB], b"x").await;
    f.outside("PUT", "dir/", "", &[BLOCK_BLOB, ("x-ms-meta-Hdi_IsFolder", "true")], b"").await;
    assert_eq!(f.keys("", true, None).await, ["a//b", "dir/"]);
    assert_eq!(f.keys("a/", false, None).await, ["a//"]);
    assert_eq!(f.stat("dir/").await.kind, ObjectKind::Folder);
    for entry in f.list("", true, None).await {
        f.store.delete(pin(&entry.key, &entry.object.unwrap())).await.unwrap();
    }
    assert_eq!(f.keys("", true, None).await, [""; 0]);
}
