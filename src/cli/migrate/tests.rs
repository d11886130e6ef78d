use serde_json::{Value, json};

use super::values::{Given, Karpenter, Report, convert};

const SECRET: &str = "hunter2";

/// A Karpenter with these variables, as `NAME=value`, and these other fields of its container.
fn karpenter(variables: &str, mut container: Value) -> Karpenter {
    let all = format!("AZURE_SUBSCRIPTION_ID=s ARM_RESOURCE_GROUP=g CLUSTER_NAME=c {variables}");
    let plain = (all.split_whitespace().filter_map(|it| it.split_once('=')))
        .map(|(name, value)| json!({"name": name, "value": value}));
    let others = container["env"].as_array().cloned().unwrap_or_default();
    container["env"] = plain.chain(others).collect();
    container["name"] = "controller".into();
    let deployment = json!({
        "metadata": {"name": "karpenter", "namespace": "nodes"},
        "spec": {"selector": {}, "template": {"spec": {"containers": [container]}}},
    });
    let account = json!({"metadata": {"annotations": {"azure.workload.identity/client-id": "id"}}});
    let maps = json!({"options": {"LOG_LEVEL": "warn", "tags": "a=b", "TOKEN": SECRET}});
    Karpenter {
        deployment: serde_json::from_value(deployment).unwrap(),
        config_maps: serde_json::from_value(maps).unwrap(),
        account: serde_json::from_value(account).unwrap(),
    }
}

fn report(variables: &str, container: Value) -> Report {
    convert(&karpenter(variables, container), &Given::default()).unwrap()
}

/// The settings that were carried over, as `NAME=value`.
fn settings(report: &Report) -> String {
    let all = report.values["settings"].as_object().unwrap().iter();
    let carried = all.filter(|(name, _)| *name != "KARPENTER_METRICS");
    let mut pairs: Vec<_> = carried
        .map(|(name, value)| format!("{name}={}", value.as_str().unwrap()))
        .collect();
    pairs.sort();
    pairs.join(" ")
}

#[test]
fn a_chosen_value_is_carried_over_and_one_that_cannot_be_is_named() {
    // Karpenter's variables, windlass's settings, and what is reported beside the plain-VM mode.
    for (variables, carried, lost) in [
        (
            "BATCH_IDLE_DURATION=1s LOG_LEVEL=info USE_SIG=False VNET_SUBNET_ID=",
            "",
            "",
        ),
        ("BATCH_IDLE_DURATION=3s", "BATCH_IDLE_DURATION=3s", ""),
        ("BATCH_IDLE_DURATION=soon", "", "BATCH_IDLE_DURATION"),
        (
            "LOCATION=westus2 NETWORK_POLICY=cilium METRICS_PORT=1",
            "",
            "",
        ),
        (
            "USE_SIG=1 SIG_SUBSCRIPTION_ID=x",
            "SIG_SUBSCRIPTION_ID=x USE_SIG=true",
            "",
        ),
        ("USE_SIG=false SIG_SUBSCRIPTION_ID=x", "", ""),
        (
            "PROVISION_MODE=aksscriptless AKS_MACHINES_POOL_NAME=p",
            "",
            "",
        ),
        (
            "MANAGE_EXISTING_AKS_MACHINES=true AKS_MACHINES_POOL_NAME=p",
            "AKS_MACHINES_POOL_NAME=p",
            "",
        ),
        (
            "PROVISION_MODE=aksmachineapi AKS_MACHINES_POOL_NAME=p",
            "AKS_MACHINES_POOL_NAME=p PROVISION_MODE=aksmachineapi",
            "",
        ),
        (
            "FEATURE_GATES=NodeRepair=true,Teleport=true",
            "FEATURE_GATES=NodeRepair=true",
            "FEATURE_GATES",
        ),
        (
            "https_proxy=http://proxy:3128",
            "HTTPS_PROXY=http://proxy:3128",
            "",
        ),
        (
            "ADDITIONAL_TAGS=owner=a@b.example",
            "ADDITIONAL_TAGS=owner=a@b.example",
            "",
        ),
        ("ADDITIONAL_TAGS=in=$(LOCATION)", "", "ADDITIONAL_TAGS"),
        (
            "NODE_IDENTITIES=a,b NEW_OPTION=1",
            "",
            "NEW_OPTION NODE_IDENTITIES",
        ),
    ] {
        let mut report = report(variables, json!({}));
        assert_eq!(settings(&report), carried, "{variables}");
        let makes_vms = report.not_carried.remove("PROVISION_MODE").is_some();
        assert_eq!(makes_vms, !variables.contains("aksmachineapi"));
        assert_eq!(itertools::join(report.not_carried.keys(), " "), lost);
    }
}

#[test]
fn a_flag_outranks_a_variable_which_outranks_a_whole_config_map() {
    let key = |name, key| json!({"name": name, "valueFrom": {"configMapKeyRef": {"name": "options", "key": key, "optional": true}}});
    let container = |args: &[&str]| {
        json!({
            "envFrom": [{"configMapRef": {"name": "options"}}],
            "env": [key("ADDITIONAL_TAGS", "tags"), key("LOG_LEVEL", "absent")],
            "args": args,
        })
    };
    for (variables, args, carried) in [
        ("", &[][..], "LOG_LEVEL=warn"),
        ("LOG_LEVEL=error", &[], "LOG_LEVEL=error"),
        (
            "LOG_LEVEL=error",
            &["--log-level", "debug"],
            "LOG_LEVEL=debug",
        ),
        (
            "",
            &["--use-sig", "-log-level=debug"],
            "LOG_LEVEL=debug USE_SIG=true",
        ),
    ] {
        let found = settings(&report(variables, container(args)));
        assert_eq!(found, format!("ADDITIONAL_TAGS=a=b {carried}"));
    }
}

#[test]
fn no_secret_is_printed_wherever_it_stands() {
    let variables = format!(
        "KUBELET_BOOTSTRAP_TOKEN={SECRET} AZURE_CLIENT_SECRET={SECRET} SSH_PUBLIC_KEY={SECRET} \
         OURS={SECRET} HTTPS_PROXY=me:{SECRET}@proxy ADDITIONAL_TAGS=a=$(OURS)"
    );
    let reference = json!({"secretKeyRef": {"name": "network", "key": "subnet"}});
    let container = json!({
        "envFrom": [{"configMapRef": {"name": "options"}}, {"secretRef": {"name": "more"}}],
        "env": [{"name": "VNET_SUBNET_ID", "valueFrom": reference}],
        "args": [format!("--token={SECRET}"), "--key", format!("-{SECRET}"), SECRET],
    });
    let mut karpenter = karpenter(&variables, container);
    let template = &mut karpenter.deployment.spec.as_mut().unwrap().template;
    template.metadata = serde_json::from_value(json!({"annotations": {"check": SECRET}})).unwrap();
    let report = convert(&karpenter, &Given::default()).unwrap();
    for printed in [report.to_string(), json!(report).to_string()] {
        assert!(!printed.to_lowercase().contains(SECRET), "{printed}");
        for named in [
            "OURS",
            "HTTPS_PROXY",
            "Secret more",
            "Secret network",
            "annotations",
        ] {
            assert!(printed.contains(named), "{named}: {printed}");
        }
    }
    assert_eq!(report.values["extraEnv"][0]["valueFrom"], reference);
}

#[test]
fn the_text_is_the_values_whatever_names_and_values_hold() {
    let env = json!([
        {"name": "A\ndryRun: false", "value": "1"},
        {"name": "ADDITIONAL_TAGS", "value": "a=b: #c"},
    ]);
    let report = report("LEADER_ELECTION_NAME=123", json!({"env": env}));
    let text = report.to_string();
    assert_eq!(
        serde_saphyr::from_str::<Value>(&text).unwrap(),
        report.values
    );
    assert_eq!(
        report.values["lease"],
        json!({"namespace": "nodes", "name": "123"})
    );
    assert!(
        text.lines()
            .all(|line| !line.starts_with('#') || line.len() <= 100),
        "{text}"
    );
}

#[test]
fn what_cannot_be_found_is_asked_for_by_its_flag() {
    let mut anonymous = karpenter("", json!({}));
    anonymous.account = Default::default();
    for (karpenter, flag) in [
        (karpenter("ARM_RESOURCE_GROUP=", json!({})), "--cluster-id"),
        (
            karpenter("AZURE_NODE_RESOURCE_GROUP=G", json!({})),
            "--cluster-id",
        ),
        (anonymous, "--client-id"),
    ] {
        let error = convert(&karpenter, &Given::default()).err().unwrap();
        assert!(error.to_string().contains(flag), "{error:#}");
        let given = Given {
            cluster_id: crate::azure::ClusterId::new("s", "mine", "c").ok(),
            client_id: Some("own".into()),
            image: None,
        };
        let values = convert(&karpenter, &given).unwrap().values;
        assert!(values["clusterId"].as_str().unwrap().contains("/mine/"));
        assert_eq!(values["clientId"], "own");
    }
}
