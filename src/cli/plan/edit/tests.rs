//! A file laid over a live object.

use windlass_sim::manifests::{deployment, pool};

use super::*;

fn paths(given: &Value, live: Value) -> (Vec<String>, Vec<String>) {
    let kind = given["kind"].as_str().unwrap().to_owned();
    let edit = Edit::new((kind, "default".into(), "a".into()), given, live);
    (
        edit.fields.into_iter().map(|it| it.path).collect(),
        edit.notes,
    )
}

#[test]
fn a_field_that_the_file_lacks_goes_unless_someone_else_set_it() {
    let given = pool("a", json!({}));
    let mut live = pool("a", json!({"weight": 5, "limits": {"cpu": 8, "nodes": 3}}));
    schema::add_defaults("NodePool", &mut live["spec"]);
    let owns =
        |manager: &str, spec: Value| json!({"manager": manager, "fieldsV1": {"f:spec": spec}});
    let file = owns("helm", json!({"f:weight": {}, "f:limits": {"f:cpu": {}}}));
    let by_hand = owns(
        "kubectl-patch",
        json!({"f:limits": {".": {}, "f:nodes": {}}, "f:padding-to-be-larger": {}}),
    );
    live["metadata"]["managedFields"] = json!([by_hand, file]);
    let (changed, notes) = paths(&given, live.clone());
    assert_eq!(changed, ["spec.limits.cpu", "spec.weight"]);
    assert!(notes[0].contains("keeps spec.limits.nodes"), "{notes:?}");

    let last = json!({"spec": {"limits": {"nodes": 2}}}).to_string();
    live["metadata"]["annotations"] =
        json!({"kubectl.kubernetes.io/last-applied-configuration": last});
    let (changed, notes) = paths(&given, live);
    assert_eq!((changed.len(), notes), (3, vec![]));
}

#[test]
fn without_a_dry_run_a_workloads_defaults_are_no_change_and_its_secrets_stay_hidden() {
    let mut given = deployment("a", 1, "0.5", json!({"replicas": null}));
    let mut live = deployment("a", 9, "500m", json!({"revisionHistoryLimit": 10}));
    let scaled = json!({"manager": "hpa", "subresource": "scale", "fieldsV1": {"f:spec": {"f:replicas": {}}}});
    live["metadata"]["managedFields"] =
        json!([{"manager": "helm", "fieldsV1": {"f:spec": {}}}, scaled]);
    live["spec"]["template"]["spec"]["dnsPolicy"] = "ClusterFirst".into();
    assert_eq!(paths(&given, live.clone()), (vec![], vec![]));

    live["spec"]["template"]["spec"]["nodeSelector"] = json!({"a": "b"});
    let env = json!([{"name": "KEY", "value": "hunter2"}]);
    given["spec"]["template"]["spec"]["containers"][0]["env"] = env;
    let edit = Edit::new(
        ("Deployment".into(), "default".into(), "a".into()),
        &given,
        live,
    );
    let shown = json!(edit).to_string();
    assert_eq!(
        (edit.fields.len(), &edit.object["spec"]["replicas"]),
        (2, &json!(9))
    );
    assert!(
        shown.contains("containers[0].env") && !shown.contains("hunter2"),
        "{shown}"
    );
}

#[test]
fn a_refusal_quotes_no_whole_object() {
    let strict = r#"patch: "{"spec":{"x":1}}": strict decoding error: unknown field "spec.x""#;
    for (refusal, is_custom, expected) in [
        (strict, true, r#"unknown field "spec.x""#),
        (
            "spec: {env: {a: b}}: immutable",
            false,
            "spec: …: immutable",
        ),
        ("should match [0-9]{1,2}", true, "should match [0-9]{1,2}"),
    ] {
        assert_eq!(super::without_objects(refusal, is_custom), expected);
    }
}
