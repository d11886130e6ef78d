//! `windlass plan` and `diff`, on files as people have them and on a live cluster.

mod bad_input;
mod diff;
mod live;

use std::io::{Seek, Write};
use std::process::{Command, Output};

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};
use tempfile::TempDir;
use windlass_sim::manifests::{class, daemon_set, deployment, pod, pool};
use windlass_sim::{Object, Scenario, Testbed, tools};

use crate::WINDLASS;

const POOL: &str = "\
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: general}
spec:
  limits: {cpu: 1000}
  template:
    spec:
      nodeClassRef: {group: karpenter.azure.com, kind: AKSNodeClass, name: default}
      requirements:
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, N]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
---
apiVersion: karpenter.azure.com/v1beta1
kind: AKSNodeClass
metadata: {name: default}
spec: {}
";

const WEB: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 6
  selector:
    matchLabels: &labels
      app: web
  template:
    metadata:
      labels: *labels
    spec:
      volumes:
        - {name: config, configMap: {name: web, defaultMode: 0644}}
      containers:
        - name: web
          resources:
            requests:
              cpu: 0.5
              memory: 1e9
          image: web
";

/// A folder with two sizes and their prices, in which the command runs with no environment.
struct Workdir(TempDir);

impl Workdir {
    fn new() -> Self {
        let workdir = Self(TempDir::new().unwrap());
        let sku = |cores: u32| {
            let capabilities = [
                ("vCPUs", cores.to_string()),
                ("MemoryGB", (4 * cores).to_string()),
                ("HyperVGenerations", "V2".into()),
                ("MaxDataDiskCount", (2 * cores).to_string()),
            ];
            json!({
                "resourceType": "virtualMachines", "name": format!("Standard_D{cores}s_v5"), "locations": ["westus2"],
                "locationInfo": [{"location": "westus2", "zones": ["1", "2", "3"]}],
                "capabilities": capabilities.map(|(name, value)| json!({"name": name, "value": value})),
            })
        };
        workdir.write("skus", json!({"value": [sku(2), sku(4)]}).to_string());
        workdir.write(
            "prices",
            json!({"onDemand": {"Standard_D2s_v5": 0.096, "Standard_D4s_v5": 0.192}}).to_string(),
        );
        workdir.write("pool.yaml", POOL);
        workdir
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    fn run(&self, args: &[&str], input: impl AsRef<[u8]>) -> Output {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin
            .write_all(input.as_ref())
            .and_then(|()| stdin.rewind())
            .unwrap();
        let mut command = Command::new(WINDLASS);
        command
            .args(["plan", "--skus", "skus", "--prices", "prices"])
            .args(args);
        command
            .env_clear()
            .current_dir(self.0.path())
            .stdin(stdin)
            .output()
            .unwrap()
    }

    /// Plans for `POOL` and this input.
    fn plan(&self, input: impl AsRef<[u8]>) -> Value {
        let output = self.run(&["-f", "pool.yaml", "-", "-o", "json"], input);
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn refusal(&self, input: impl AsRef<[u8]>) -> String {
        self.write("bad.yaml", input);
        let output = self.run(&["-f", "pool.yaml", "-f", "bad.yaml"], "");
        assert_eq!(
            (output.status.code(), &output.stdout[..]),
            (Some(1), &[][..])
        );
        String::from_utf8(output.stderr).unwrap()
    }
}

fn pods(plan: &Value) -> Vec<&str> {
    plan.items("/nodes")
        .iter()
        .flat_map(|node| node.items("/pods"))
        .filter_map(Value::as_str)
        .sorted()
        .collect()
}

fn sizes(plan: &Value) -> Vec<&str> {
    plan.items("/nodes")
        .iter()
        .map(|node| node.text("/size"))
        .collect()
}

#[test]
fn the_same_workload_gives_the_same_plan_however_it_was_saved() {
    let workdir = Workdir::new();
    let plan = workdir.plan(WEB);
    let node = &plan["nodes"][0];
    let fields =
        ["pool", "size", "zone", "capacityType", "pricePerHour"].map(|field| node[field].clone());
    assert_eq!(
        json!(fields),
        json!([
            "general",
            "Standard_D4s_v5",
            "westus2-1",
            "on-demand",
            0.205150685
        ])
    );
    assert_eq!(
        (
            pods(&plan).len(),
            &plan["pricePerHour"],
            &plan["unschedulable"],
            &plan["notes"]
        ),
        (6, &json!(0.205150685), &json!([]), &json!([]))
    );

    let object: Value = serde_saphyr::from_str(&WEB.replace("0644", "420")).unwrap();
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}});
    let forms = [
        WEB.replace("  replicas: 6\n", "  replicas: 1\n  replicas: 6\n").into_bytes(),
        format!("\u{feff}{}", WEB.replace('\n', "\r\n")).into_bytes(),
        format!("\u{feff}{WEB}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("---\n# nothing\n---\n{service}\n---\n{WEB}---\n{WEB}...\n").into_bytes(),
        format!("{service}\n{object:#}").into_bytes(),
        serde_saphyr::to_string(&json!({"apiVersion": "v1", "kind": "List", "items": [service, object]})).unwrap().into_bytes(),
        json!({"apiVersion": "apps/v1", "kind": "DeploymentList", "items": [{"metadata": object["metadata"], "spec": object["spec"]}]}).to_string().into_bytes(),
    ];
    for form in forms {
        assert_eq!(
            workdir.plan(&form),
            plan,
            "{}",
            String::from_utf8_lossy(&form)
        );
    }
    workdir.write("apps/deep/web.YML", WEB);
    workdir.write("apps/README.md", "# not: [yaml");
    let from_folder = workdir.run(&["-f", ".", "-o", "json"], "");
    assert_eq!(
        serde_json::from_slice::<Value>(&from_folder.stdout).unwrap(),
        plan
    );
}

#[test]
fn each_kind_of_workload_stands_for_its_pods() {
    let of_kind = |version: &str, kind: &str, name, spec| {
        let mut workload = deployment(name, 2, "10m", spec);
        (workload["apiVersion"], workload["kind"]) = (version.into(), kind.into());
        workload
    };
    let owned = |mut object: Value, kind: &str, owner: &str| {
        object["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": "1"}]);
        object
    };
    let mut running = owned(
        pod("web", "10m", json!({"nodeName": "elsewhere"})),
        "ReplicaSet",
        "web-1",
    );
    running["metadata"]["name"] = "web-x".into();
    let disks = ["a", "b", "c"].map(|name| json!({"metadata": {"name": name}, "spec": {}}));
    let plan = Workdir::new().plan(
        json!([
            deployment("web", 2, "10m", json!({})),
            owned(
                of_kind("apps/v1", "ReplicaSet", "web-1", json!({})),
                "Deployment",
                "web"
            ),
            running,
            of_kind(
                "apps/v1",
                "StatefulSet",
                "db",
                json!({"volumeClaimTemplates": disks})
            ),
            of_kind(
                "batch/v1",
                "Job",
                "job",
                json!({"replicas": null, "parallelism": 5, "completions": 1, "template": {"spec": {"restartPolicy": "Never"}}})
            ),
            of_kind("batch/v1", "CronJob", "cron", json!({})),
            of_kind("argoproj.io/v1alpha1", "Rollout", "canary", json!({})),
            daemon_set("agent", "1", json!({})),
        ])
        .to_string(),
    );
    assert_eq!(
        pods(&plan),
        ["db-0", "db-1", "job-0", "web-0", "web-x"].map(|name| format!("default/{name}"))
    );
    // Six data disks are more than the smaller size takes.
    assert_eq!(
        (sizes(&plan), &plan["nodes"][0]["cpuUsed"]),
        (vec!["Standard_D4s_v5"], &json!(0.272))
    );
    assert!(plan.text("/notes/0").contains("CronJob cron"), "{plan}");
    assert!(
        plan.text("/notes/1")
            .contains("Rollout canary: kind: skipped"),
        "{plan}"
    );
}

#[test]
fn limit_ranges_runtime_classes_and_static_pools_count() {
    let workdir = Workdir::new();
    let bare = pod(
        "bare",
        "0",
        json!({"runtimeClassName": "kata", "containers": [{"name": "c", "image": "i"}]}),
    );
    let range = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": 1}}]}});
    let runtime = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "kata"}, "handler": "kata", "overhead": {"podFixed": {"cpu": 1}}});
    assert_eq!(
        sizes(&workdir.plan(json!([bare, range]).to_string())),
        ["Standard_D2s_v5"]
    );
    assert_eq!(
        sizes(&workdir.plan(json!([bare, range, runtime]).to_string())),
        ["Standard_D4s_v5"]
    );
    let plan = workdir.plan(json!([bare, pool("fixed", json!({"replicas": 2}))]).to_string());
    assert_eq!(
        (
            plan.items("/nodes")
                .iter()
                .map(|node| node.text("/pool"))
                .collect_vec(),
            pods(&plan)
        ),
        (vec!["fixed"; 2], vec!["default/bare"])
    );
}

#[test]
fn a_daemon_that_selects_any_aks_node_counts_offline() {
    let term = json!({"matchExpressions": [{"key": "kubernetes.azure.com/cluster", "operator": "Exists"}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let proxy = daemon_set(
        "kube-proxy",
        "1",
        json!({"template": {"spec": {"affinity": affinity}}}),
    );
    let plan = Workdir::new().plan(json!([proxy, pod("web", "1", json!({}))]).to_string());
    assert_eq!(sizes(&plan), ["Standard_D4s_v5"]);
}

#[test]
fn the_table_gives_the_cost_and_the_reason_for_each_pod_left_out() {
    let output = Workdir::new().run(
        &["-f", "pool.yaml", "-"],
        format!(
            "{WEB}---\n{}",
            deployment("huge", 7, "5", json!({"replica": 1}))
        ),
    );
    let expected = "\
POOL      SIZE              ZONE        CAPACITY    NODES   PODS   CPU   MEMORY   USD/HOUR
general   Standard_D4s_v5   westus2-1   on-demand   1       6      78%   52%      0.2052

1 new node for 6 pods: $0.2052 an hour, $150 a month.
An hour: VM $0.1920, OS disk $0.0132.

7 pods left out:
  default/huge-0, default/huge-1, default/huge-2, default/huge-3, default/huge-4 and 2 more
    NoCompatibleInstanceTypes: pool general: cpu 5 is asked for, and its matching sizes have at most 3860m free after daemons
";
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    assert_eq!(
        String::from_utf8_lossy(&output.stderr),
        "note: standard input:24: Deployment huge: spec.replica: unknown field, ignored\n"
    );
}
