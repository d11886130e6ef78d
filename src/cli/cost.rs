//! `windlass cost`: what the hourly bill is spent on.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;

use super::output::{Output, table};
use super::view::{ClusterArgs, ClusterView};
use crate::api::setting;
use crate::catalog::HOURS_A_MONTH;
use crate::cli::price::rounded;
use crate::controllers::cost::decide::{NodeCost, split};
use crate::controllers::pricing::decide::billed;
use crate::model::Pod;
use crate::telemetry::cost::Uses;

const DAY: SignedDuration = SignedDuration::from_hours(24);
/// The row of the pods that lack the label, or of the claims that have no pool.
const NONE: &str = "(none)";

#[derive(clap::Args)]
pub struct Args {
    /// What each row is: pool, namespace, node, or label:KEY
    #[arg(long, default_value = "namespace", value_parser = grouping)]
    by: Grouping,
    #[command(flatten)]
    source: ClusterArgs,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Grouping {
    Pool,
    Namespace,
    Node,
    #[strum(to_string = "label:{0}")]
    Label(String),
}

fn grouping(text: &str) -> Result<Grouping, String> {
    match (text, text.strip_prefix("label:")) {
        ("pool", _) => Ok(Grouping::Pool),
        ("namespace", _) => Ok(Grouping::Namespace),
        ("node", _) => Ok(Grouping::Node),
        (_, Some(key)) => {
            let pattern = "([-.0-9a-z]{1,253}/)?[0-9A-Za-z][-_.0-9A-Za-z]{0,62}";
            setting::matching(key, pattern, "a label's key, as in label:team").map(Grouping::Label)
        }
        _ => Err("expected pool, namespace, node or label:KEY".into()),
    }
}

pub async fn run(mut args: Args) -> anyhow::Result<String> {
    args.source.with_journal = true;
    let view = args.source.read().await?;
    args.output.render(&CostReport::of(&view, &args.by))
}

/// All prices are in USD an hour.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CostReport {
    time: Timestamp,
    by: String,
    /// They add up to `price_per_hour`.
    rows: Vec<Row>,
    price_per_hour: f64,
    nodes: usize,
    /// Claims that the daemon has not priced yet.
    unpriced_claims: usize,
    unused_last_day: Unused,
}

/// The machines that were removed without ever having had a pod.
#[derive(Debug, PartialEq, Serialize)]
struct Unused {
    nodes: usize,
    /// In USD, for their whole lives.
    cost: f64,
}

impl Unused {
    fn of(view: &ClusterView) -> Self {
        let costs = view.journal.lives.iter().filter_map(|life| {
            let gone = (life.gone).filter(|gone| view.now.duration_since(*gone) <= DAY)?;
            life.record.cost_in_vain(gone)
        });
        let (nodes, cost) = costs.fold((0, 0.0), |(nodes, sum), cost| (nodes + 1, sum + cost));
        let cost = rounded(cost);
        Self { nodes, cost }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: String,
    /// `workloads`, `daemons`, `headroom` or `idle`.
    #[serde(rename = "use")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pods: Option<usize>,
    price_per_hour: f64,
    /// For a pool or a node: the parts of its whole price.
    #[serde(skip_serializing_if = "Option::is_none")]
    whole: Option<Uses>,
}

impl CostReport {
    fn of(view: &ClusterView, by: &Grouping) -> Self {
        let nodes = split(&view.snapshot, &view.bill(), &view.stored.buffers);
        let mut rows = match by {
            Grouping::Pool => of_nodes(&nodes, |it| it.claim.pool().unwrap_or(NONE).into()),
            Grouping::Node => of_nodes(&nodes, |it| {
                it.node
                    .map_or(it.claim.name_any(), |node| node.name.clone())
            }),
            Grouping::Namespace => of_pods(&nodes, |pod, _| pod.namespace()),
            Grouping::Label(key) => {
                let spaces = view.snapshot.namespaces.iter();
                let spaces: HashMap<_, _> = spaces
                    .filter_map(|it| Some((&*it.name, it.labels.get(key)?)))
                    .collect();
                of_pods(&nodes, |pod, host| {
                    let value = pod
                        .labels
                        .get(key)
                        .or_else(|| spaces.get(pod.namespace()).copied());
                    value
                        .or_else(|| host.node?.labels.get(key))
                        .map_or(NONE, String::as_str)
                })
            }
        };
        let size = |row: &Row| row.whole.map_or(row.price_per_hour, Uses::total);
        rows.sort_by(|a, b| rounded(size(b)).total_cmp(&rounded(size(a))));
        let all: Uses = nodes.iter().map(|it| it.uses).sum();
        rows.extend(
            all.named()
                .into_iter()
                .skip(1)
                .map(|(kind, price_per_hour)| Row {
                    name: format!("({kind})"),
                    kind,
                    price_per_hour,
                    ..Row::default()
                }),
        );
        Self {
            time: view.now,
            by: by.to_string(),
            rows,
            price_per_hour: rounded(all.total()),
            nodes: nodes.len(),
            unpriced_claims: billed(&view.snapshot.claims).count() - nodes.len(),
            unused_last_day: Unused::of(view),
        }
    }
}

fn workloads(name: String, pods: usize, price_per_hour: f64, whole: Option<Uses>) -> Row {
    Row {
        name,
        kind: "workloads",
        pods: Some(pods),
        price_per_hour,
        whole,
    }
}

fn of_nodes(nodes: &[NodeCost], name: impl Fn(&NodeCost) -> String) -> Vec<Row> {
    let groups = nodes.iter().into_group_map_by(|it| name(it));
    let rows = BTreeMap::from_iter(groups).into_iter().map(|(name, own)| {
        let whole: Uses = own.iter().map(|it| it.uses).sum();
        let pods = own.iter().map(|it| it.pods.len()).sum();
        workloads(name, pods, whole.workloads, Some(whole))
    });
    rows.collect()
}

fn of_pods<'a>(
    nodes: &[NodeCost<'a>],
    name: impl Fn(&'a Pod, &NodeCost<'a>) -> &'a str,
) -> Vec<Row> {
    let mut groups = BTreeMap::<_, (usize, f64)>::new();
    for node in nodes {
        for &(pod, price) in &node.pods {
            let (pods, sum) = groups.entry(name(pod, node)).or_default();
            (*pods, *sum) = (*pods + 1, *sum + price);
        }
    }
    let rows = groups
        .into_iter()
        .map(|(name, (pods, price))| workloads(name.into(), pods, price, None));
    rows.collect()
}

fn percent(part: f64, whole: f64) -> String {
    match whole > 0.0 {
        true => format!("{:>4.0}%", 100.0 * part / whole),
        false => String::new(),
    }
}

impl fmt::Display for CostReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_wholes = self.rows.iter().any(|row| row.whole.is_some());
        let total = Row {
            name: "In all".into(),
            pods: Some(self.rows.iter().filter_map(|row| row.pods).sum()),
            price_per_hour: self.price_per_hour,
            whole: has_wholes.then(|| self.rows.iter().filter_map(|row| row.whole).sum()),
            ..Row::default()
        };
        let rows = self.rows.iter().chain([&total]).map(|row| {
            let (price, whole) = (row.price_per_hour, row.whole);
            [
                row.name.clone(),
                row.pods
                    .map(|pods| format!("{pods:>5}"))
                    .unwrap_or_default(),
                format!("{price:>8.4}"),
                format!("{:>9.2}", price * HOURS_A_MONTH),
                percent(price, self.price_per_hour),
                whole
                    .map(|it| format!("{:>9.4}", it.total()))
                    .unwrap_or_default(),
                whole
                    .map(|it| percent(it.idle, it.total()))
                    .unwrap_or_default(),
            ]
        });
        let [whole, idle] = if has_wholes {
            ["WHOLE $/H", " IDLE"]
        } else {
            ["", ""]
        };
        let by = self
            .by
            .strip_prefix("label:")
            .map_or(self.by.to_uppercase(), Into::into);
        writeln!(
            f,
            "{}",
            table(
                [&by, " PODS", "  $/HOUR", "  $/MONTH", "SHARE", whole, idle],
                rows
            )
        )?;
        write!(
            f,
            "\nNodes: {}, at today's prices, split by what pods request",
            self.nodes
        )?;
        match self.unpriced_claims {
            0 => writeln!(f, ".")?,
            count => writeln!(f, ". Claims with no price yet: {count}.")?,
        }
        if has_wholes {
            writeln!(
                f,
                "$/HOUR is what the workloads there request; WHOLE adds daemons, headroom and idle."
            )?;
        }
        let Unused { nodes, cost } = self.unused_last_day;
        writeln!(
            f,
            "Removed in the last 24 hours without ever having had a pod: {nodes}, which cost ${cost:.2}."
        )
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;
    use windlass_sim::manifests::{deployment, pool};

    use super::*;
    use crate::catalog::Price;
    use crate::fixtures::World;
    use crate::model::Namespace;
    use crate::scheduling::price_key;

    /// Three nodes at $1. The team is named by one pod, by another's namespace, and not at all.
    fn view() -> ClusterView {
        let mut world = World::new([
            pool("main", json!({})),
            deployment("web", 3, "1", json!({})),
        ]);
        world.settle();
        let (mut view, team) = (ClusterView::default(), |name: &str| {
            [("team".into(), name.into())].into()
        });
        let (vm, disk, prepaid) = (0.9, 0.1, 0.0);
        let prices = world
            .snapshot
            .claims
            .iter()
            .map(|it| (price_key(it).unwrap(), Price { vm, disk, prepaid }));
        view.stored.prices = prices.collect();
        view.snapshot = world.snapshot;
        let (name, labels) = ("shop".to_owned(), team("sales"));
        view.snapshot
            .namespaces
            .push(Arc::new(Namespace { name, labels }));
        for pod in &mut view.snapshot.pods[..2] {
            Arc::make_mut(&mut Arc::make_mut(pod).shape).namespace = "shop".into();
        }
        Arc::make_mut(&mut view.snapshot.pods[0]).labels = Arc::new(team("web"));
        view
    }

    #[test]
    fn every_grouping_adds_up_to_the_bill() {
        for (by, names) in [
            ("pool", "main"),
            ("namespace", "shop default"),
            ("node", "main-0001 main-0002 main-0003"),
            ("label:team", "(none) sales web"),
            ("label:karpenter.sh/capacity-type", "on-demand"),
        ] {
            let report = CostReport::of(&view(), &grouping(by).unwrap());
            let found = report.rows.iter().map(|row| &row.name).join(" ");
            assert_eq!(
                (&*report.by, found),
                (by, format!("{names} (daemons) (headroom) (idle)"))
            );
            let sum = rounded(report.rows.iter().map(|row| row.price_per_hour).sum());
            assert_eq!((sum, report.price_per_hour), (3.0, 3.0), "{by}");
        }
        for bad in ["", "team", "label:", "label:a b"] {
            assert!(grouping(bad).is_err(), "{bad}");
        }
    }
}
