//! Gathers what `plan` and `diff` read: manifests, the region's sizes and prices, and the cluster.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use jiff::Timestamp;

use super::edit::{self, Edit};
use super::manifests::Manifests;
use super::{input, sizes, text};
use crate::api::setting;
use crate::azure::{self, Azure};
use crate::catalog::ClusterFacts;
use crate::cli::reservations::read_groups;
use crate::cli::view::{ClusterArgs, ClusterView, connect};
use crate::model::Snapshot;
use crate::provider::{self, CatalogLoader};
use crate::scheduling::{self, Market, Options, ceilings};

#[derive(clap::Args)]
pub struct Sources {
    /// Manifests: files, folders, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    pub files: Vec<PathBuf>,
    /// The namespace of objects that name none [default: your kubeconfig's, or offline `default`]
    #[arg(short, long, value_parser = setting::namespace)]
    namespace: Option<String>,
    /// The sizes, from `az vm list-skus --all -l REGION`. With it, Azure is not asked
    #[arg(long, value_name = "FILE")]
    pub skus: Option<PathBuf>,
    /// The prices, as {"onDemand": {SIZE: PRICE}, "spot": {…}} or from the retail prices API [default: estimates]
    #[arg(long, value_name = "FILE", requires = "skus")]
    prices: Option<PathBuf>,
    /// The region, if the sizes are of several
    #[arg(long, requires = "skus")]
    region: Option<String>,
    /// The share of a size's memory that its Node is not expected to report, from 0 to 0.5
    #[arg(long, env = "VM_MEMORY_OVERHEAD_PERCENT", default_value_t = ClusterFacts::DEFAULT_MEMORY_OVERHEAD, value_parser = provider::overhead)]
    vm_memory_overhead_percent: f64,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    policies: scheduling::Settings,
    #[command(flatten)]
    azure: azure::Settings,
}

pub struct Gathered {
    pub manifests: Manifests,
    /// Empty offline, as is the view.
    pub edits: Vec<Edit>,
    pub view: ClusterView,
    pub market: Market,
    pub options: Options,
    pub notes: Vec<String>,
}

impl Sources {
    pub async fn gather(&mut self, live: bool) -> Result<Gathered> {
        let (mut manifests, mut notes) = (Manifests::default(), Vec::new());
        let client = if live { Some(connect().await?) } else { None };
        let current = client.as_ref().map(|it| it.default_namespace().to_owned());
        manifests.namespace = self.namespace.clone().or(current);
        manifests.sources = live.then(Default::default);
        input::read(&self.files, &mut manifests, &mut notes)?;
        ensure!(
            self.files.is_empty() || !manifests.is_empty(),
            "found no pool, class or workload in {}{}",
            self.files.iter().map(|path| text::display(path)).join(", "),
            notes.iter().take(1).map(|it| format!(" ({it})")).join("")
        );
        self.cluster.with_workloads =
            manifests.has_buffers() || !self.policies.scheduler_config.is_empty();
        let of_cluster = async {
            let Some(client) = &client else {
                return Ok(Default::default());
            };
            let edits = edit::resolve(client, &mut manifests, &mut notes);
            let edits = tokio::time::timeout(self.cluster.timeout, edits);
            let (view, edits) = tokio::join!(self.cluster.read(), edits);
            anyhow::Ok((
                view?,
                edits.context("the API server did not answer in time")??,
            ))
        };
        let mut on_prices = Vec::new();
        let ((view, edits), mut market): ((ClusterView, _), _) =
            tokio::try_join!(of_cluster, self.market(&mut on_prices))?;
        notes.append(&mut on_prices);
        market.facts.memory_overhead = self.vm_memory_overhead_percent;
        market.unavailable = view.stored.unavailable.clone();
        market.learned = view.stored.learned.clone();
        let options = Options {
            settings: self.policies.clone(),
            ..Options::default()
        };
        Ok(Gathered {
            manifests,
            edits,
            view,
            market,
            options,
            notes,
        })
    }

    /// Adds what only Azure knows of this cluster: its reservation groups and its ceilings.
    pub async fn complete(
        &self,
        snapshot: &mut Snapshot,
        market: &mut Market,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let azure = self.skus.is_none().then_some(&self.azure);
        read_groups(snapshot, market, azure, notes).await?;
        if azure.is_some() {
            market.ceilings = ceilings::count(snapshot, &market.facts, &Default::default());
        }
        Ok(())
    }

    async fn market(&self, notes: &mut Vec<String>) -> Result<Market> {
        let Some(skus) = &self.skus else {
            return (tokio::time::timeout(self.cluster.timeout, self.ask_azure(notes)).await)
                .context("Azure did not answer in time")
                .flatten()
                .context("reading the sizes from Azure; --skus FILE does without");
        };
        let (mut catalog, now) = (
            sizes::catalog(skus, self.region.as_deref())?,
            Timestamp::now(),
        );
        (catalog.sizes.iter_mut()).for_each(|size| size.allow_for_retirement(now));
        if let Some(prices) = &self.prices {
            catalog.prices = sizes::prices(prices, &catalog.region, notes)?;
        }
        let facts = ClusterFacts {
            region: catalog.region.clone(),
            // Any name gives nodes AKS's cluster label, which AKS's own DaemonSets select on.
            node_resource_group: "unknown".to_owned(),
            ..ClusterFacts::default()
        };
        Ok(Market {
            catalog: Arc::new(catalog),
            facts,
            ..Market::default()
        })
    }

    async fn ask_azure(&self, notes: &mut Vec<String>) -> Result<Market> {
        let id = self.azure.cluster()?;
        // The write guard always refuses, so no write could be sent even by mistake.
        let azure = Azure::new(&self.azure, Arc::new(|| false))?;
        Ok(CatalogLoader::new(azure, id).load_once(notes).await?)
    }
}
