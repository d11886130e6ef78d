//! Files as people save them, and the limits on them.

use anyhow::{Context as _, Result, anyhow};
use itertools::Itertools;
use serde_json::json;
use windlass_sim::manifests::{deployment, pod};

use super::manifests::Manifests;
use super::*;
use crate::fixtures;

const POD: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: p
spec:
  containers: [{name: c, image: i}]
";

/// The names of the pods that the file stands for, and the notes on it.
fn read(file: impl Into<Vec<u8>>) -> Result<(Vec<String>, Vec<String>)> {
    let (text, remark) = text::decode(file.into())?;
    let (mut manifests, mut notes) = (Manifests::default(), Vec::from_iter(remark));
    input::add("f", &text, &mut manifests, &mut notes)?;
    let snapshot = manifests
        .apply(Snapshot::default(), Timestamp::UNIX_EPOCH)
        .map_err(|error| anyhow!(error))?;
    let names = snapshot.pods.iter().map(|pod| pod.name.clone());
    Ok((names.collect(), notes))
}

#[track_caller]
fn refused(file: impl Into<Vec<u8>>, words: &str) {
    let error = format!("{:#}", read(file).unwrap_err());
    assert!(error.contains(words), "{error}");
}

#[test]
fn encodings_line_ends_and_markers_change_nothing() {
    let both = format!("{POD}---\n{}", POD.replace("name: p", "name: q"));
    let [p, q] = ["p", "q"].map(|name| pod(name, "1", json!({})));
    let untyped = [&p, &q].map(|pod| json!({"metadata": pod["metadata"], "spec": pod["spec"]}));
    let sorted = json!({"apiVersion": "v1", "items": untyped, "kind": "PodList"});
    let texts = [
        both.replace('\n', "\r"),
        both.replace('\n', "\r\n"),
        both.replace("---", "--- # next"),
        both.replace("---", "...\n%YAML 1.2\n---"),
        both.replace("---\n", "---\n\u{feff}"),
        both.replace("  name: p", "  name: p\n  labels: {commit: 123e4567}"),
        format!("{p} # one\n--- {q}"),
        format!("[{p}, {q},]"),
        format!("{p}{q}"),
        format!("{p}\n---\n{}", POD.replace("name: p", "name: q")),
        format!("# one\n---\n---\n  {}", both.replace('\n', "\n  ")).replace("  ---", "---"),
        both.replace(
            "spec:",
            "  annotations:\n    a: |\n      ---\n      b\nspec:",
        ),
        both.replace("spec:", "spec:\n  priority: 5.0"),
        serde_saphyr::to_string(&sorted).unwrap(),
        sorted.to_string(),
    ];
    let marked = format!("\u{feff}{both}");
    let utf16 = [u16::to_le_bytes, u16::to_be_bytes]
        .map(|order| marked.encode_utf16().flat_map(order).collect_vec());
    for file in texts.map(String::into_bytes).into_iter().chain(utf16) {
        let shown = String::from_utf8_lossy(&file).into_owned();
        let (pods, notes) = read(file).context(shown.clone()).unwrap();
        assert_eq!((pods.join(" "), notes), ("p q".into(), vec![]), "{shown}");
    }
    let (pods, notes) = read([b"#\n# Zo\xeb\n", both.as_bytes()].concat()).unwrap();
    assert!(pods.len() == 2 && notes[0].starts_with("line 2 is not UTF-8"));
}

#[test]
fn what_would_lose_an_object_is_refused() {
    refused(POD.repeat(2), "put --- between objects");
    refused(format!("{POD}\0---\n{POD}"), "not text");
    let unmarked_utf16 = POD.encode_utf16().flat_map(u16::to_le_bytes);
    refused(unmarked_utf16.collect_vec(), "save it as UTF-8");
    let list = format!("{:#}", json!([pod("p", "1", json!({}))]));
    refused(list.trim_end_matches(']'), "EOF");
}

#[test]
fn a_second_object_of_one_name_gets_a_note_unless_it_is_a_copy() {
    let notes = |second: &str| read(format!("{POD}---\n{second}")).unwrap().1;
    assert_eq!(
        notes(&POD.replace("name: p", "name: p\n  namespace: default")),
        [""; 0]
    );
    assert_eq!(
        notes(&POD.replace("name: p", "name: p\n  namespace: other")),
        [""; 0]
    );
    let notes = notes(&POD.replace("image: i", "image: j"));
    assert!(
        notes[0].starts_with("f:11: Pod p: metadata.name: an earlier object"),
        "{notes:?}"
    );
}

#[test]
fn only_the_helm_hooks_that_a_release_runs_are_counted() {
    for (hook, pods) in [
        ("test", 0),
        ("test-success", 0),
        ("pre-delete", 0),
        ("pre-install,test", 1),
        ("post-upgrade", 1),
    ] {
        let annotated = format!("name: p\n  annotations: {{helm.sh/hook: {hook:?}}}");
        let (names, notes) = read(POD.replace("name: p", &annotated)).unwrap();
        assert_eq!((names.len(), notes.len()), (pods, 1 - pods), "{hook}");
    }
}

#[test]
fn lines_are_those_of_the_file_in_every_document() {
    refused(format!("{POD}---\na: b\n c: d: e"), "line 9");
    refused(format!("{POD}---\n{{\n\"a\": 1 2 ]"), "line 9");
    refused(
        format!("{POD}---\na:\u{a0}b\nc: d"),
        "line 8 has a no-break space",
    );
    let bad = POD.replace("name: c", "name: 1");
    refused(
        format!("{POD}---\n\n{bad}"),
        "f:14: Pod p: spec.containers[0].name",
    );
    let merged = "x: &x\n  priority: high\nspec:\n  <<: *x";
    refused(POD.replace("spec:", merged), "f:8: Pod p: spec.priority");
}

#[test]
fn a_list_may_hold_more_than_one_object_may() {
    let zeros = |count| {
        format!(
            r#"{{"apiVersion": "v1", "kind": "X", "a": [{}0]}}"#,
            "0,".repeat(count)
        )
    };
    read(format!(
        r#"{{"items": [{0}, {0}], "kind": "List"}}"#,
        zeros(499_990)
    ))
    .unwrap();
    refused(zeros(500_000), "limit of 500000 values");
}

#[test]
fn nesting_is_limited_alike_in_yaml_and_json() {
    let test = || {
        let nested = |depth| format!("{}0{}", "[".repeat(depth), "]".repeat(depth));
        for (start, end) in [("a: ", ""), (r#"{"a": "#, "}")] {
            read(format!("{start}{}{end}", nested(63))).unwrap();
            refused(format!("{start}{}{end}", nested(64)), "limit of 64 levels");
            refused(format!("{start}{}{end}", nested(100_000)), "limit");
        }
    };
    // The stack of the main thread, which the command reads on. A test's own is a quarter of that.
    let thread = std::thread::Builder::new().stack_size(8 << 20);
    thread.spawn(test).unwrap().join().unwrap();
}

#[test]
fn aliases_cannot_grow_a_file_without_bound_even_a_document_at_a_time() {
    let document = format!(
        "a: &a {}\nb: [{}]\n---\n",
        "x".repeat(10_000),
        ["*a"; 1000].join(",")
    );
    read(document.clone()).unwrap();
    refused(document.repeat(2), "aliases grow the file");
}

#[test]
fn what_manifests_stand_for_is_limited() {
    let many = |name| deployment(name, 300_000, "1", json!({}));
    refused(
        json!([many("a"), many("b")]).to_string(),
        "more than 500000 pods",
    );
    let mut set = many("db");
    set["kind"] = "StatefulSet".into();
    set["spec"]["volumeClaimTemplates"] = json!([{}, {}, {}, {}]);
    refused(set.to_string(), "more than 1000000 volume claims");

    let floor = |n| {
        format!(
            r#"{{"apiVersion":"autoscaling/v2","kind":"HorizontalPodAutoscaler","metadata":{{"name":"{n}"}}}}"#
        )
    };
    refused(
        (0..=300_000).map(floor).join(""),
        "more than 300000 objects",
    );

    let unknown = (0..1500).map(|n| format!("  x{n}: 1\n")).join("");
    let (_, notes) = read(format!("{POD}{unknown}")).unwrap();
    assert!(notes.len() == 1001 && notes[1000].contains("left out"));
}

#[test]
fn a_folder_of_too_many_files_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for n in 0..=10_000 {
        std::fs::write(folder.path().join(format!("{n}.yaml")), "").unwrap();
    }
    let error = input::read(
        &[folder.path().into()],
        &mut Manifests::default(),
        &mut Vec::new(),
    )
    .err();
    assert!(error.unwrap().to_string().contains("more than 10000 files"));
}

#[test]
fn static_pools_may_not_ask_for_nodes_without_bound() {
    let pool = windlass_sim::manifests::pool("a", json!({}));
    let mut world = fixtures::World::new([pool]);
    Arc::make_mut(&mut world.snapshot.pools[0]).spec.replicas = Some(i64::MAX);
    let planned = plan(
        &world.snapshot,
        world.market,
        &world.options,
        world.now,
        &mut Vec::new(),
    );
    assert!(
        planned
            .err()
            .unwrap()
            .to_string()
            .contains("more than 100000 nodes")
    );
}
