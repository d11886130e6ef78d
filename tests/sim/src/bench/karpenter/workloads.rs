//! Five workloads of 60 to 200 pods, the same in every run.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::manifests::{deployment, pdb, pool};

/// Millicores and MiB.
type Requests = (u32, u32);

const SMALL: [Requests; 6] = [
    (100, 256),
    (250, 512),
    (250, 1024),
    (500, 512),
    (500, 2048),
    (1000, 2048),
];
const LARGE: [Requests; 6] = [
    (500, 6144),
    (1000, 12288),
    (2000, 14336),
    (2000, 2048),
    (3000, 4096),
    (6000, 8192),
];

#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    clap::ValueEnum,
    Deserialize,
    Serialize,
    strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Workload {
    /// 20 services of small pods, all at once
    Services,
    /// 12 services with PDBs: half spread over zones, and half one to a node
    Spread,
    /// Large pods, some heavy on memory and some on CPU
    Large,
    /// 20 services that arrive five at a time
    Growing,
    /// 20 services that then lose three fifths of their pods
    Shrinking,
}

/// On-demand general sizes, under the default consolidation and budget.
pub fn general_pool() -> Value {
    let within = |key, values: &[&str]| json!({"key": key, "operator": "In", "values": values});
    let requirements = [
        within("karpenter.sh/capacity-type", &["on-demand"]),
        within("karpenter.azure.com/sku-family", &["D", "E", "F"]),
        within("kubernetes.io/arch", &["amd64"]),
    ];
    let disruption =
        json!({"consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": "10%"}]});
    pool(
        "general",
        json!({"template": {"spec": {"requirements": requirements}}, "disruption": disruption}),
    )
}

impl Workload {
    /// The objects to apply, each stage once the pods of the one before are Ready.
    pub fn stages(self) -> Vec<Vec<Value>> {
        let rng = &mut StdRng::seed_from_u64(self as u64);
        let (count, replicas, shapes) = match self {
            Self::Spread => (12, 3..=9, SMALL),
            Self::Large => (12, 2..=8, LARGE),
            _ => (20, 5..=15, SMALL),
        };
        let services: Vec<_> = (0..count)
            .map(|index| {
                let requests = shapes[rng.random_range(0..shapes.len())];
                self.service(index, rng.random_range(replicas.clone()), requests)
            })
            .collect();
        match self {
            Self::Services | Self::Large => vec![services],
            Self::Spread => {
                let budgets =
                    (0..count).map(|index| pdb(&name(index), json!({"maxUnavailable": 1})));
                vec![budgets.chain(services).collect()]
            }
            Self::Growing => services.chunks(5).map(<[_]>::to_vec).collect(),
            Self::Shrinking => {
                let mut fewer = services.clone();
                for replicas in fewer.iter_mut().map(|it| &mut it["spec"]["replicas"]) {
                    *replicas = replicas.as_u64().map(|all| all * 2 / 5).into();
                }
                vec![services, fewer]
            }
        }
    }

    fn service(self, index: usize, replicas: usize, (cpu, memory): Requests) -> Value {
        let name = name(index);
        let own = json!({"matchLabels": {"app": name}});
        let mut spec = match (self, index % 2) {
            (Self::Spread, 0) => json!({"topologySpreadConstraints": [
                {"labelSelector": own, "topologyKey": "topology.kubernetes.io/zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"},
            ]}),
            (Self::Spread, _) => {
                json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
                    {"labelSelector": own, "topologyKey": "kubernetes.io/hostname"},
                ]}}})
            }
            _ => json!({}),
        };
        let requests = json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")});
        spec["containers"] =
            json!([{"name": "main", "image": "pause", "resources": {"requests": requests}}]);
        deployment(&name, replicas, "0", json!({"template": {"spec": spec}}))
    }
}

fn name(index: usize) -> String {
    format!("service-{index}")
}
