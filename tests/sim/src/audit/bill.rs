//! Works out what the claims' machines cost, and judges the cost that the daemon exports.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::Timestamp;
use serde_json::Value;

use super::selectors::{Labels, meets_all, parts, size_labels};
use super::states::{quantity, texts};
use super::{Evidence, Findings, POOL_LABEL, Rule};
use crate::azure::VmView;
use crate::kube_api::Object;

const COST: &str = "windlass_pool_hourly_cost_dollars";
const USED: &str = "windlass_commitment_used";
const SYNCED: &str = "windlass_last_sync_timestamp_seconds";
/// Prices may be rounded to a millionth of a dollar.
const ROUNDING: f64 = 1e-6;
const HOURS_A_MONTH: f64 = 730.0;
/// The most GiB of each tier that can hold an OS, and its dollars a month as Premium and Standard SSD.
const DISKS: [(u64, f64, f64); 7] = [
    (32, 5.28, 2.4),
    (64, 10.21, 4.8),
    (128, 19.71, 9.6),
    (256, 38.01, 19.2),
    (512, 73.22, 38.4),
    (1024, 135.17, 76.8),
    (2048, 259.05, 153.6),
];

/// In dollars an hour.
#[derive(Debug, Default)]
pub struct Bill {
    pub total: f64,
    /// How much of each commitment in force is used.
    pub used: BTreeMap<String, f64>,
}

struct Line<'a> {
    vm: &'a VmView,
    labels: Labels,
    vcpus: f64,
    /// Of the VM alone.
    price: f64,
    /// The share of that price which no commitment pays.
    unpaid: f64,
}

struct Commitment<'a> {
    object: &'a Value,
    amount: f64,
    /// The share of a VM's price that a savings plan pays for it. A reservation has none.
    rate: Option<f64>,
}

pub(super) fn judge(evidence: &Evidence, findings: &mut Findings) {
    let Some(exported) = &evidence.exported else {
        return;
    };
    let bill = bill(evidence);
    let differ = |a: f64, b: f64| (a - b).abs() > ROUNDING * (evidence.claims.len() + 1) as f64;
    let cost = exported.sum(COST, &[]);
    if let Some(Bill { total, .. }) = bill.as_ref().filter(|it| differ(it.total, cost)) {
        let detail = format!("is ${cost:.6} an hour, and the machines cost ${total:.6}");
        findings.add(Rule::Mispriced, COST, detail);
    }
    for Commitment { object, amount, .. } in in_force(evidence) {
        let name = object.name();
        let used = exported.sum(USED, &[("commitment", name)]);
        let own = bill.as_ref().and_then(|it| it.used.get(name));
        if used > amount + ROUNDING {
            findings.add(
                Rule::Mispriced,
                name,
                format!("has {used} of {amount} used"),
            );
        } else if let Some(own) = own.filter(|own| differ(**own, used)) {
            findings.add(Rule::Mispriced, name, format!("has {used} used, not {own}"));
        }
    }
}

/// The bill that the daemon must export. `None` if none does, or the auditor cannot be sure.
pub fn bill(evidence: &Evidence) -> Option<Bill> {
    // A daemon that has read no price list can only estimate.
    let exported = evidence.exported.as_ref()?;
    if exported.sum(SYNCED, &[("source", "prices")]) == 0.0 {
        return None;
    }
    let id = |object: &Value, pointer| object.text(pointer).to_lowercase();
    let vms = evidence.vms.iter();
    let vms: BTreeMap<_, _> = vms.map(|it| (it.provider_id.to_lowercase(), it)).collect();
    let nodes = evidence.nodes.iter();
    let nodes: BTreeMap<_, _> = nodes.map(|it| (id(it, "/spec/providerID"), it)).collect();
    let overlays = overlays(evidence);
    let (mut bill, mut lines) = (Bill::default(), Vec::new());
    for claim in &evidence.claims {
        let id = id(claim, "/status/providerID");
        let vm = (vms.get(&id)).filter(|_| claim.is_ready() && !claim.is_deleting())?;
        lines.push(Line::of(evidence, vm, nodes.get(&id)?, &overlays)?);
        let machine = evidence.machines.get(&vm.node_name)?;
        bill.total += disk_price(vm, machine)? * evidence.disk_price_scale.unwrap_or(1.0);
    }
    let commitments = in_force(evidence);
    // Which of two like VMs the first one pays for would decide what is left for the second.
    let is_narrow = |it: &Commitment| !it.object.items("/spec/requirements").is_empty();
    if commitments.len() > 1 && commitments.iter().any(is_narrow) {
        return None;
    }
    for commitment in commitments {
        let used = commitment.pay(&mut lines)?;
        bill.used.insert(commitment.object.name().to_owned(), used);
    }
    bill.total += lines.iter().map(|it| it.price * it.unpaid).sum::<f64>();
    Some(bill)
}

impl<'a> Line<'a> {
    fn of(evidence: &Evidence, vm: &'a VmView, node: &Value, overlays: &[&Value]) -> Option<Self> {
        let vcpus = node.label("kubernetes.azure.com/sku-cpu").parse().ok()?;
        let pool = evidence.timeline.pools.named(node.label(POOL_LABEL)).last();
        let mut labels = match pool {
            Some(pool) => pool.last().labels.clone(),
            None => texts(&node["metadata"]["labels"]),
        };
        labels.extend(size_labels(&vm.size, vcpus));
        for key in [
            POOL_LABEL,
            "topology.kubernetes.io/zone",
            "kubernetes.io/arch",
        ] {
            labels.insert(key.into(), node.label(key).into());
        }
        let capacity_type = if vm.spot { "spot" } else { "on-demand" };
        labels.insert("karpenter.sh/capacity-type".into(), capacity_type.into());

        let mut price = vm.price_per_hour.filter(|list| *list > 0.0)?;
        for overlay in overlays {
            if meets_all(&labels, overlay.items("/spec/requirements"))? {
                price = reprice(overlay, price)?;
                break;
            }
        }
        Some(Self {
            vm,
            labels,
            vcpus: vcpus.into(),
            price,
            unpaid: 1.0,
        })
    }
}

/// The list price of a machine's OS disk, in dollars an hour. `machine` is in Azure's shape.
pub fn disk_price(vm: &VmView, machine: &Value) -> Option<f64> {
    let system = &machine["properties"]["operatingSystem"];
    if system["osDiskType"] == "Ephemeral" {
        return Some(0.0);
    }
    let gib = system["osDiskSizeGB"].as_u64()?;
    let (_, premium, standard) = DISKS.into_iter().find(|(most, ..)| gib <= *most)?;
    // An `s` in a size's name says that it takes Premium disks.
    let (family, _, features) = parts(&vm.size);
    let monthly = match family.ends_with('S') || features.split('_').next()?.contains('s') {
        true => premium,
        false => standard,
    };
    Some(monthly / HOURS_A_MONTH)
}

/// `None` if the overlay has no price, or a bad one.
fn reprice(overlay: &Value, list: f64) -> Option<f64> {
    let number = |text: &str| text.parse().ok().filter(|it: &f64| it.abs() <= 1e6);
    let price = match overlay.text("/spec/priceAdjustment") {
        "" => number(overlay.text("/spec/price"))?,
        change => match change.strip_suffix('%') {
            Some(percent) => list * (1.0 + number(percent)? / 100.0),
            None => list + number(change)?,
        },
    };
    Some(price.max(0.0))
}

/// Those that set prices, in the order in which they count.
fn overlays(evidence: &Evidence) -> Vec<&Value> {
    let weight = |overlay: &Value| overlay["spec"]["weight"].as_i64();
    let all = evidence.overlays.iter();
    // A conflict may be over a size that no machine has, and capacity is not judged here. So the
    // daemon's refusal stands, but only of an overlay that has a rival or gives capacity.
    let is_refused = |overlay: &Value| {
        let is_rival = |it: &Value| weight(it) == weight(overlay) && it.name() > overlay.name();
        overlay.condition("Ready")["status"] == "False"
            && (all.clone().any(is_rival) || !overlay["spec"]["capacity"].is_null())
    };
    (all.clone())
        .filter(|it| evidence.has_feature("NodeOverlay") && reprice(it, 1.0).is_some())
        .filter(|it| !is_refused(it))
        .sorted_by_key(|it| Reverse((weight(it), it.name())))
        .collect()
}

/// Reservations first, then savings plans by descending discount. Among equals, the oldest.
fn in_force(evidence: &Evidence) -> Vec<Commitment<'_>> {
    let all = evidence.commitments.iter();
    all.sorted_by_key(|it| (it.text("/metadata/creationTimestamp"), it.name()))
        .filter_map(|object| Commitment::of(object, evidence.now))
        .sorted_by(|a, b| a.rate.unwrap_or(0.0).total_cmp(&b.rate.unwrap_or(0.0)))
        .collect()
}

impl<'a> Commitment<'a> {
    fn of(object: &'a Value, now: Timestamp) -> Option<Self> {
        let spec = &object["spec"];
        if let Some(end) = spec["expires"].as_str() {
            end.parse().ok().filter(|end: &Timestamp| *end > now)?;
        }
        let (amount, rate) = match spec["reservation"]["vcpus"].as_f64() {
            Some(vcpus) => (vcpus, None),
            None => {
                let (plan, sound) = (&spec["savingsPlan"], 0.0..100.0);
                let percent = plan.text("/discount").strip_suffix('%')?.trim().parse();
                let percent: f64 = percent.ok().filter(|it| sound.contains(it))?;
                let hourly = plan["hourly"].as_f64();
                let hourly = hourly.unwrap_or_else(|| quantity(plan.text("/hourly")));
                (hourly, Some(1.0 - percent / 100.0))
            }
        };
        (amount >= 0.0).then_some(Self {
            object,
            amount,
            rate,
        })
    }

    /// Pays for what it can, the dearest vCPUs first, and gives how much of it that takes.
    fn pay(&self, lines: &mut [Line]) -> Option<f64> {
        let plain = |series: &str| series.replace('_', "").to_lowercase();
        let series = plain(self.object.text("/spec/reservation/series"));
        lines.sort_by(|a, b| (b.price / b.vcpus).total_cmp(&(a.price / a.vcpus)));
        let mut left = self.amount;
        for line in lines.iter_mut().filter(|it| !it.vm.spot) {
            let (family, _, features) = parts(&line.vm.size);
            let whole = match self.rate {
                Some(rate) => line.price * rate,
                None if plain(&format!("{family}{features}")) == series => line.vcpus,
                // A GPU series has several spellings.
                None if family.starts_with('N') => return None,
                None => continue,
            };
            if whole > 0.0 && meets_all(&line.labels, self.object.items("/spec/requirements"))? {
                let share = line.unpaid.min(left / whole);
                line.unpaid -= share;
                left = (left - share * whole).max(0.0);
            }
        }
        Some(self.amount - left)
    }
}
