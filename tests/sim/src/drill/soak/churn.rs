//! The soak's cluster, and everything that its users and Azure do to it.

use std::time::Duration;

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::autoscaler::Autoscaler;
use crate::audit::POOL_LABEL;
use crate::azure::{ClusterConfig, Fault, FaultKind, Reservation, Seed, VmKind};
use crate::drill::storm;
use crate::manifests::{class, daemon_set, deployment, on_demand, pdb, pool};
use crate::{Object, Testbed, kubelet, wait};

const D2: &str = "Standard_D2s_v5";
/// Sizes that run out, each of a family of its own. An offering is then avoided for an hour.
const SCARCE: [&str; 7] = [
    "Standard_D2as_v5",
    "Standard_D2ads_v5",
    "Standard_D2ds_v5",
    "Standard_D2ls_v5",
    "Standard_D2s_v3",
    "Standard_D2s_v4",
    "Standard_F2s_v2",
];
/// The agent pool whose count is its AgentPool's, and the one whose count is cluster-autoscaler's.
const DECLARED: &str = "declared";
const SCALED: &str = "scaled";
/// How the names of short-lived pools, and of machines without a claim, begin.
pub const VISITOR: &str = "visitor-";
pub const STRAY: &str = "stray-";
/// The name of a capacity reservation group, and of its class, pool and workload.
pub const RESERVED: &str = "reserved";

#[derive(Clone, Copy, Debug)]
enum Act {
    /// Scales a Deployment to a size within these bounds.
    Scale(&'static str, usize, usize),
    ResizeStaticPool,
    ResizeAgentPool,
    Autoscale,
    /// Replaces a pool and its workload by new ones, whose cheapest size runs out.
    Visit,
    Drift,
    Retag,
    Evict,
    LoseVm,
    Sicken,
    DeleteNode,
    Orphan,
    Spoil(FaultKind),
}

/// Shuffled and played to its end, again and again, so that every stretch of a run is alike.
const DECK: [Act; 26] = [
    Act::Scale("web", 1, 3),
    Act::Scale("web", 8, 12),
    Act::Scale("web", 0, 12),
    Act::Scale("precious", 0, 0),
    Act::Scale("precious", 1, 1),
    Act::Scale("tolerant", 0, 0),
    Act::Scale("tolerant", 1, 2),
    Act::Scale("batch", 1, 2),
    Act::Scale("batch", 2, 4),
    Act::Scale(RESERVED, 0, 0),
    Act::Scale(RESERVED, 1, 3),
    Act::ResizeStaticPool,
    Act::ResizeStaticPool,
    Act::ResizeAgentPool,
    Act::Autoscale,
    Act::Visit,
    Act::Drift,
    Act::Retag,
    Act::Evict,
    Act::LoseVm,
    Act::Sicken,
    Act::DeleteNode,
    Act::Orphan,
    Act::Spoil(FaultKind::NeverRegisters),
    Act::Spoil(FaultKind::CreateFailed),
    Act::Spoil(FaultKind::DeleteFails),
];

pub struct Churn<'a> {
    bed: &'a Testbed,
    pub autoscaler: Autoscaler,
    dice: StdRng,
    hand: Vec<Act>,
    round: usize,
    /// The round whose short-lived pool exists.
    visitor: usize,
}

fn app(name: &str, replicas: usize, cpu: &str, pool: &str, annotations: Value) -> Value {
    let spec = json!({"nodeSelector": {POOL_LABEL: pool}, "tolerations": storm::impatient()});
    let template = json!({"metadata": {"annotations": annotations}, "spec": spec});
    deployment(name, replicas, cpu, json!({"template": template}))
}

fn agent_pool(name: &str, mut spec: Value) -> Value {
    json_patch::merge(
        &mut spec,
        &json!({"mode": "User", "sku": D2, "replicas": 1}),
    );
    json!({"apiVersion": "windlass.dev/v1alpha1", "kind": "AgentPool", "metadata": {"name": name}, "spec": spec})
}

/// Reserves two machines, of neither the cheapest size nor the first zone that their pool allows.
pub fn reserve(cluster: &mut ClusterConfig) {
    let group = cluster.capacity_reservation_groups.entry(RESERVED.into());
    group.or_default().reservations.push(Reservation {
        size: "Standard_E2s_v5".into(),
        zone: Some(2),
        quantity: 2,
        ..Reservation::default()
    });
}

impl<'a> Churn<'a> {
    pub async fn start(bed: &'a Testbed, seed: u64) -> Result<Self> {
        let selling = |requirements| json!({"spec": {"requirements": requirements}});
        let mut spot = on_demand(&[D2]);
        spot[0]["values"] = json!(["spot"]);
        let main = json!({
            "template": selling(on_demand(&[D2, "Standard_D4s_v5"])),
            "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "2s", "budgets": [{"nodes": "2"}]},
        });
        // A sick node loses its pods, and would often go as empty before it is due for repair.
        let lingering = json!({"consolidateAfter": "15s"});
        let one_at_a_time = json!({"budgets": [{"nodes": "1"}]});
        let brief = json!({"expireAfter": "40s", "terminationGracePeriod": "20s"});
        let mut tolerant = app("tolerant", 1, "300m", "main", json!({}));
        tolerant["spec"]["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        let group = json!({"groupID": bed.azure.cluster().reservation_group_id(RESERVED)});
        let reserved = json!({"nodeClassRef": {"name": RESERVED}, "requirements": on_demand(&[D2, "Standard_E2s_v5"])});
        bed.apply([
            class(RESERVED, json!({"capacityReservation": group})),
            pool(RESERVED, json!({"template": {"spec": reserved}})),
            app(RESERVED, 1, "1", RESERVED, json!({})),
            tolerant,
            pdb("tolerant", json!({"maxUnavailable": 1})),
            class("default", json!({})),
            pool("main", main),
            pool(
                "spot",
                json!({"template": selling(spot), "disruption": lingering}),
            ),
            pool("fixed", json!({"replicas": 2, "disruption": one_at_a_time})),
            pool("brief", json!({"template": {"spec": brief}})),
            agent_pool(DECLARED, json!({})),
            agent_pool(
                SCALED,
                json!({"clusterAutoscaler": {"minSize": 0, "maxSize": 3}}),
            ),
            daemon_set("agent", "50m", json!({})),
            app("web", 6, "700m", "main", json!({kubelet::SHUTDOWN: "1s"})),
            pdb("web", json!({"maxUnavailable": 1})),
            app(
                "precious",
                1,
                "700m",
                "main",
                json!({"karpenter.sh/do-not-disrupt": "true"}),
            ),
            app("batch", 2, "1", "spot", json!({})),
            app("mayfly", 1, "1", "brief", json!({})),
        ])
        .await?;
        // Nobody's, in windlass's own Machines pool. The auditor objects if it is deleted.
        bed.azure.seed(Seed {
            name: "foreign".into(),
            ..Seed::default()
        })?;
        let churn = Self {
            bed,
            autoscaler: Autoscaler::new(SCALED)?,
            dice: StdRng::seed_from_u64(seed),
            hand: Vec::new(),
            round: 0,
            visitor: 0,
        };
        churn.welcome().await?;
        Ok(churn)
    }

    pub async fn step(&mut self) -> Result<()> {
        if self.hand.is_empty() {
            self.hand = DECK.into();
            self.hand.shuffle(&mut self.dice);
            self.round += 1;
        }
        let (act, roll) = (self.hand.remove(0), self.dice.random_range(0..1 << 16));
        // The object that an act picks may go before it is written to.
        wait::until(&format!("{act:?}"), async || self.play(act, roll).await).await
    }

    async fn play(&mut self, act: Act, roll: usize) -> Result<()> {
        let (bed, round) = (self.bed, self.round);
        let (kube, azure) = (&bed.kube, &bed.azure);
        let edit = async |plural, name, spec: Value| {
            kube.patch(plural, name, json!({"spec": spec}))
                .await
                .map(drop)
        };
        match act {
            Act::Scale(name, least, most) => {
                kube.scale("deployments", name, least + roll % (most - least + 1))
                    .await?
            }
            Act::ResizeStaticPool => kube.scale("nodepools", "fixed", 1 + roll % 3).await?,
            Act::ResizeAgentPool => {
                edit("agentpools", DECLARED, json!({"replicas": round % 3})).await?
            }
            // As cluster-autoscaler does, it gives up while no leader listens.
            Act::Autoscale => drop(self.autoscaler.resize([0, 2, 1, 3][round % 4]).await),
            Act::Visit => {
                self.dismiss().await?;
                self.visitor = round;
                self.welcome().await?;
            }
            Act::Drift => match round % 3 {
                0 => azure.publish_image(&format!("{}01.01.0", 2100 + round)),
                1 => {
                    let template = json!({"metadata": {"labels": {"round": round.to_string()}}});
                    edit("nodepools", "main", json!({"template": template})).await?
                }
                _ => (self.pick("fixed", roll).await?.iter()).try_for_each(|it| azure.drift(it))?,
            },
            Act::Retag => {
                let tags = json!({"round": round.to_string()});
                for name in ["default", RESERVED] {
                    edit("aksnodeclasses", name, json!({"tags": tags})).await?;
                }
            }
            Act::Evict => {
                (self.pick("spot", roll).await?.iter()).try_for_each(|it| azure.evict(it))?
            }
            Act::LoseVm => {
                (self.pick("fixed", roll).await?.iter()).try_for_each(|it| azure.remove_vm(it))?
            }
            Act::Sicken => {
                if let Some(node) = self.pick("spot", roll).await? {
                    let since = format!("{:.0}", jiff::Timestamp::now());
                    let unready = json!({"type": "Ready", "status": "False", "reason": "KubeletNotReady", "lastTransitionTime": since});
                    kube.patch_status("nodes", &node, json!({"conditions": [unready]}))
                        .await?;
                }
            }
            Act::DeleteNode => {
                if let Some(node) = self.pick("main", roll).await? {
                    kube.delete("nodes", &node).await?;
                }
            }
            Act::Orphan => {
                let (cluster, name) = (azure.cluster().name, format!("{STRAY}{round}"));
                azure.seed(Seed::karpenter(VmKind::Machine, &cluster, "lost", &name))?;
            }
            Act::Spoil(kind) => azure.add_fault(Fault::new(kind).count(1)),
        }
        Ok(())
    }

    /// One of a pool's working Nodes. None while another ails, since repair would then pause.
    async fn pick(&self, pool: &str, roll: usize) -> Result<Option<String>> {
        let selector = format!("{POOL_LABEL}={pool},karpenter.sh/initialized=true");
        let mut nodes = self.bed.kube.select("nodes", &selector).await?;
        nodes.retain(|node| !node.has_taint("karpenter.sh/disrupted"));
        let fit = !nodes.is_empty() && nodes.iter().all(Object::is_ready);
        Ok(fit.then(|| nodes[roll % nodes.len()].name().to_owned()))
    }

    async fn welcome(&self) -> Result<()> {
        let (name, scarce) = (self.visitor_name(), SCARCE[self.visitor % SCARCE.len()]);
        let shortage = match self.visitor % 3 {
            0 => FaultKind::Quota,
            _ => FaultKind::Stockout,
        };
        let fault = Fault::new(shortage).size(scarce).count(1);
        self.bed
            .azure
            .add_fault(fault.lasting(Duration::from_secs(60)));
        let sizes = json!({"requirements": on_demand(&[scarce, "Standard_E4s_v5"])});
        let objects = [
            pool(&name, json!({"template": {"spec": sizes}})),
            app(&name, 1, "1", &name, json!({})),
        ];
        self.bed.apply(objects).await
    }

    async fn dismiss(&self) -> Result<()> {
        let (kube, name) = (&self.bed.kube, self.visitor_name());
        for plural in ["deployments", "nodepools"] {
            if kube.find(plural, &name).await?.is_some() {
                kube.delete(plural, &name).await?;
            }
        }
        Ok(())
    }

    fn visitor_name(&self) -> String {
        format!("{VISITOR}{}", self.visitor)
    }

    /// Asks for a last, fixed demand, and waits until all of it is met.
    pub async fn settle(&self) -> Result<()> {
        let (bed, kube) = (self.bed, &self.bed.kube);
        self.dismiss().await?;
        kube.scale("nodepools", "fixed", 2).await?;
        kube.patch("agentpools", DECLARED, json!({"spec": {"replicas": 1}}))
            .await?;
        let demand = [
            ("web", 7),
            ("batch", 2),
            (RESERVED, 1),
            ("precious", 0),
            ("tolerant", 0),
            ("mayfly", 0),
        ];
        for (name, replicas) in demand {
            kube.scale("deployments", name, replicas).await?;
        }
        for (name, replicas) in demand {
            bed.await_running(name, replicas).await?;
        }
        let is_fixed = |claim: &Value| claim.label(POOL_LABEL) == "fixed";
        kube.await_count("nodeclaims", 2, is_fixed).await?;
        kube.await_count("nodeclaims", 0, |claim| claim.is("Drifted"))
            .await?;
        wait::until("agent pools and tags to be as asked", async || {
            let (vms, class) = (
                bed.azure.vms(),
                kube.get("aksnodeclasses", "default").await?,
            );
            for (pool, asked) in [(DECLARED, 1), (SCALED, self.autoscaler.target().await?)] {
                let has = vms.iter().filter(|vm| vm.pool == pool).count();
                ensure!(has == asked, "{pool} has {has} VMs, not {asked}");
            }
            for vm in vms
                .iter()
                .filter(|vm| vm.tags.contains_key(crate::audit::CLAIM_TAG))
            {
                let tag = vm.tags.get("round").map_or("", String::as_str);
                ensure!(
                    tag == class.text("/spec/tags/round"),
                    "{} has old tags",
                    vm.name
                );
            }
            Ok(())
        })
        .await
    }

    /// Takes all demand away, and waits until nothing of windlass's is left in Azure.
    pub async fn clear(&self) -> Result<()> {
        let kube = &self.bed.kube;
        for (plural, name) in [
            ("deployments", "web"),
            ("deployments", "batch"),
            ("deployments", RESERVED),
            ("nodepools", "fixed"),
        ] {
            kube.scale(plural, name, 0).await?;
        }
        for name in [DECLARED, SCALED] {
            kube.delete("agentpools", name).await?;
        }
        kube.await_count("nodeclaims", 0, |_| true).await?;
        kube.await_count("agentpools", 0, |_| true).await?;
        kube.await_count("nodes", 1, |_| true).await.map(drop)
    }
}
