//! A seeded generator of pools and workloads, for judging the planner.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::manifests::{daemon_set, deployment, pool};

const ZONE: &str = "topology.kubernetes.io/zone";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// The objects of one case. Its pools use the class `default`.
#[derive(Clone, Debug)]
pub struct Case {
    pub pools: Vec<Value>,
    pub daemon_sets: Vec<Value>,
    /// Unbound, and each for one zonal disk.
    pub volume_claims: Vec<Value>,
    /// Each labels its pods `app: NAME`.
    pub deployments: Vec<Value>,
}

#[derive(Clone, Copy, Debug)]
pub struct Generator<'a> {
    /// A region with three zones.
    pub region: &'a str,
    pub most_workloads: usize,
    pub most_replicas: usize,
    /// Also makes limits and pods that cannot all be satisfied. Without it every pod can run, in
    /// whatever order kube-scheduler binds them.
    pub hostile: bool,
}

fn requirement(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

fn pick<T: Copy + Default>(rng: &mut StdRng, from: &[T]) -> T {
    from.choose(rng).copied().unwrap_or_default()
}

fn term(app: &str, key: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key})
}

fn spread(app: &str, key: &str, max_skew: u32) -> Value {
    let mut spread = term(app, key);
    spread["maxSkew"] = max_skew.into();
    spread["whenUnsatisfiable"] = "DoNotSchedule".into();
    spread
}

fn required(kind: &str, terms: Value) -> Value {
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
}

impl Generator<'_> {
    /// Names end in the seed, so that cases can follow each other in one cluster.
    pub fn case(&self, seed: u64) -> Case {
        let rng = &mut StdRng::seed_from_u64(seed);
        let pools = self.pools(seed, rng);
        let daemon = |n: usize, rng: &mut StdRng| {
            let spec = if n == 0 {
                json!({"tolerations": [{"operator": "Exists"}]})
            } else {
                json!({"nodeSelector": {ZONE: format!("{}-2", self.region)}})
            };
            daemon_set(
                &format!("d{n}-{seed}"),
                pick(rng, &["50m", "100m", "300m"]),
                json!({"template": {"spec": spec}}),
            )
        };
        let daemon_sets = (0..rng.random_range(0..=2))
            .map(|n| daemon(n, rng))
            .collect();
        let deployments = (0..rng.random_range(1..=self.most_workloads))
            .map(|n| self.workload(n, seed, rng))
            .collect();
        let claim = json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": format!("disk-{seed}")}, "spec": {"storageClassName": "managed-csi"},
        });
        Case {
            pools,
            volume_claims: self.hostile.then_some(claim).into_iter().collect(),
            daemon_sets,
            deployments,
        }
    }

    /// A general pool, a tainted one with a label that pods choose, and sometimes a preferred one.
    fn pools(&self, seed: u64, rng: &mut StdRng) -> Vec<Value> {
        let sizes = |rng: &mut StdRng| {
            vec![
                requirement(
                    "karpenter.azure.com/sku-family",
                    "In",
                    pick(rng, &[&["D"][..], &["D", "E"], &["D", "E", "F"]]),
                ),
                requirement(
                    "karpenter.azure.com/sku-cpu",
                    "Lt",
                    &[pick(rng, &["5", "9", "17"])],
                ),
                requirement(
                    "karpenter.sh/capacity-type",
                    "In",
                    pick(rng, &[&["on-demand"][..], &["on-demand", "spot"]]),
                ),
            ]
        };
        let mut general = json!({"template": {"spec": {"requirements": sizes(rng)}}});
        let mut team = sizes(rng);
        team.push(requirement("team", "In", &["red", "blue"]));
        let taint = json!({"key": "dedicated", "value": "team", "effect": "NoSchedule"});
        let team = json!({"template": {"spec": {"requirements": team, "taints": [taint]}}});
        let preferred = json!({"weight": 50, "limits": {"cpu": pick(rng, &["4", "8", "20"])}, "template": {"spec": {"requirements": sizes(rng)}}});
        if self.hostile && rng.random_bool(0.3) {
            general["limits"] =
                json!({pick(rng, &["cpu", "nodes"]): rng.random_range(1..30).to_string()});
        }
        let all = [
            ("general", general),
            ("team", team),
            ("preferred", preferred),
        ];
        all.into_iter()
            .take(rng.random_range(2..=3))
            .map(|(name, spec)| pool(&format!("{name}-{seed}"), spec))
            .collect()
    }

    fn workload(&self, n: usize, seed: u64, rng: &mut StdRng) -> Value {
        let name = format!("w{n}-{seed}");
        let (first, zone) = (
            format!("w0-{seed}"),
            format!("{}-{}", self.region, rng.random_range(1..=3)),
        );
        let mut replicas = rng.random_range(1..=self.most_replicas);
        let requests = json!({"cpu": pick(rng, &["100m", "250m", "500m", "1", "1500m", "3"]), "memory": pick(rng, &["128Mi", "512Mi", "1Gi", "3Gi", "6Gi"])});
        let mut container =
            json!({"name": "main", "image": "pause", "resources": {"requests": requests}});
        let mut spec = match rng.random_range(0..if self.hostile { 19 } else { 13 }) {
            0 => json!({"nodeSelector": {ZONE: zone}}),
            1 => required(
                "nodeAffinity",
                json!({"nodeSelectorTerms": [{"matchExpressions": [requirement(ZONE, "NotIn", &[&zone, "0"])]}]}),
            ),
            2 => {
                json!({"nodeSelector": {"team": pick(rng, &["red", "blue"])}, "tolerations": [{"key": "dedicated", "operator": "Exists"}]})
            }
            3 => {
                let mut spread = spread(&name, ZONE, rng.random_range(1..=2));
                spread["minDomains"] = 3.into();
                json!({"topologySpreadConstraints": [spread]})
            }
            4 => {
                json!({"topologySpreadConstraints": [spread(&name, HOSTNAME, rng.random_range(2..=4))]})
            }
            5 => required("podAntiAffinity", json!([term(&name, HOSTNAME)])),
            6 => {
                replicas = replicas.min(if self.hostile { 5 } else { 3 });
                required("podAntiAffinity", json!([term(&name, ZONE)]))
            }
            7 => required(
                "podAffinity",
                json!([term(
                    if rng.random_bool(0.5) { &name } else { &first },
                    ZONE
                )]),
            ),
            8 => {
                container["ports"] =
                    json!([{"containerPort": 80, "hostPort": pick(rng, &[8080, 8081])}]);
                json!({})
            }
            9 if n > 0 => required("podAntiAffinity", json!([term(&first, HOSTNAME)])),
            10 => json!({"nodeSelector": {"kubernetes.io/arch": "amd64"}}),
            13 => required(
                "podAffinity",
                json!([term(
                    if rng.random_bool(0.5) { &name } else { &first },
                    HOSTNAME
                )]),
            ),
            14 => required("podAntiAffinity", json!([term(&first, ZONE)])),
            15 => json!({"nodeSelector": {"team": "green"}}),
            16 => {
                json!({"topologySpreadConstraints": [spread(&name, ZONE, 1), spread(&name, HOSTNAME, 1)]})
            }
            17 => json!({"nodeSelector": {ZONE: "0"}}),
            18 => {
                json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": format!("disk-{seed}")}}]})
            }
            _ => json!({}),
        };
        spec["containers"] = json!([container]);
        deployment(&name, replicas, "0", json!({"template": {"spec": spec}}))
    }
}

impl Case {
    pub fn objects(&self) -> impl Iterator<Item = Value> {
        self.pools
            .iter()
            .chain(&self.daemon_sets)
            .chain(&self.volume_claims)
            .chain(&self.deployments)
            .cloned()
    }
}
