//! Reads the cluster once, for commands that report on it. It makes no call to Azure.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Event};
use kube::api::{Api, ListParams};
use kube::{Client, Config, ResourceExt};

use super::liveness::LeaseArgs;
use super::output::warn;
use super::pools::{AgentPoolsView, optional};
use crate::agentpool::autoscaler;
use crate::api::{NodeClaim, NodePool, labels, setting};
use crate::cluster::events::COMPONENT;
use crate::cluster::write::status_code;
use crate::cluster::{Cluster, Extras};
use crate::controllers::disruption::decide::DisruptionStatuses;
use crate::controllers::journal::{self, Journal, PodWait};
use crate::controllers::pricing::decide::billed;
use crate::controllers::stored_state::{CONFIG_MAP, StoredState};
use crate::model::Snapshot;
use crate::scheduling::pricing::Commitments;
use crate::scheduling::{Bill, price_key};

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The namespace that windlass runs in; found by itself if you may list ConfigMaps
    #[arg(long, env = "SYSTEM_NAMESPACE", value_parser = setting::namespace)]
    system_namespace: Option<String>,
    /// How long to wait for the cluster
    #[arg(long, default_value = "60s", value_parser = setting::period)]
    pub timeout: Duration,
    #[command(flatten)]
    lease: LeaseArgs,
    /// Whether to read every workload and Service too.
    #[arg(skip)]
    pub with_workloads: bool,
    #[arg(skip)]
    pub without_pods: bool,
    /// Whether to read the journal too.
    #[arg(skip)]
    pub with_journal: bool,
    /// Whether to read windlass's Events too.
    #[arg(skip)]
    pub with_events: bool,
}

#[derive(Default)]
pub struct ClusterView {
    pub now: Timestamp,
    /// The kubeconfig's current namespace.
    pub namespace: String,
    pub snapshot: Snapshot,
    pub stored: StoredState,
    /// The waits of pending pods, by `namespace/name`.
    pub pending: HashMap<String, PodWait>,
    pub journal: Journal,
    /// Set where windlass runs only agent pools or the autoscaler service.
    pub no_machines: bool,
    pub agent_pools: AgentPoolsView,
    /// windlass's events, oldest first, by the UID of their subject.
    pub events: HashMap<String, Vec<EventRecord>>,
}

/// One of windlass's Events.
#[derive(Clone, Debug, PartialEq)]
pub struct EventRecord {
    pub kind: String,
    pub subject: String,
    pub time: Timestamp,
    pub reason: String,
    pub message: String,
}

/// A client that reports a failure at once instead of retrying.
pub async fn connect() -> anyhow::Result<Client> {
    let mut config = Config::infer()
        .await
        .context("finding the cluster: set KUBECONFIG or run in a pod")?;
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

impl ClusterArgs {
    pub async fn read(&self) -> anyhow::Result<ClusterView> {
        self.in_time(self.fetch()).await
    }

    pub async fn in_time<T>(
        &self,
        read: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        // This timeout is the longer one, since the lists say in their own error what they lack.
        let timeout = self.timeout.saturating_add(Duration::from_secs(5));
        let read = tokio::time::timeout(timeout, read).await;
        read.context("the API server did not answer in time")?
    }

    async fn fetch(&self) -> anyhow::Result<ClusterView> {
        let client = connect().await?;
        let probe = Api::<NodePool>::all(client.clone())
            .list_metadata(&ListParams::default().limit(1))
            .await;
        let service = self.namespace_of(&client, autoscaler::CONFIG_MAP).await;
        let agent_pools = AgentPoolsView::read(&client, service.ok().flatten().as_deref()).await;
        // An install with only some of Karpenter's CRDs is broken. One with none runs no machines.
        let claims = Api::<NodeClaim>::all(client.clone())
            .list_metadata(&ListParams::default().limit(1))
            .await;
        let probe = if claims.is_err() && matches!(agent_pools, Ok(Some(_))) {
            optional(probe)
        } else {
            probe.map(Some)
        };
        ensure!(
            probe.as_ref().err().and_then(status_code) != Some(404),
            "the cluster has no NodePool CRD; `windlass doctor` says what is missing"
        );
        let machines = probe
            .context("listing NodePools; `windlass doctor` checks the cluster and the CRDs")?
            .is_some();
        let of_machines = async {
            if !machines {
                return Ok(Default::default());
            }
            let extras = Extras {
                pods: !self.without_pods,
                workloads: self.with_workloads,
            };
            let (cluster, stored) = tokio::try_join!(
                Cluster::read(&client, extras, self.timeout),
                self.stored(&client)
            )?;
            let mut snapshot = cluster.snapshot();
            snapshot.pauses = Arc::new(stored.0.pauses.clone());
            Ok((snapshot, stored))
        };
        let events = async {
            if !self.with_events {
                return Ok(Vec::new());
            }
            let ours = ListParams::default().fields(&format!("source={COMPONENT}"));
            let listed = Api::<Event>::all(client.clone()).list(&ours).await;
            Ok(listed.context("listing events")?.items)
        };
        let leader = async { Ok(self.lease.warning(&client).await.filter(|_| machines)) };
        let joined: anyhow::Result<_> = tokio::try_join!(of_machines, events, leader);
        let ((snapshot, (stored, pending, mut journal)), events, no_leader) = joined?;
        no_leader.into_iter().for_each(warn);
        let live: HashSet<_> = snapshot.claims.iter().map(|it| it.name_any()).collect();
        journal.add_moves(stored.disruption.reports(), |claim| live.contains(claim));
        // Event times have whole seconds; the order of writes settles the rest.
        let version = |event: &Event| {
            event
                .resource_version()
                .and_then(|it| it.parse::<u64>().ok())
        };
        let events = events
            .into_iter()
            .sorted_by_cached_key(|event| (time(event), version(event)));
        Ok(ClusterView {
            now: Timestamp::now(),
            namespace: client.default_namespace().to_owned(),
            snapshot,
            no_machines: !machines,
            agent_pools: agent_pools?.unwrap_or_default(),
            stored,
            pending: pending.into_iter().map(|it| (it.pod.clone(), it)).collect(),
            journal,
            events: events.map(by_subject).into_group_map(),
        })
    }

    pub async fn namespace_of(
        &self,
        client: &Client,
        config_map: &str,
    ) -> anyhow::Result<Option<String>> {
        let mut namespace = self.system_namespace.clone();
        if namespace.is_none() {
            let named = ListParams::default().fields(&format!("metadata.name={config_map}"));
            let found = Api::<ConfigMap>::all(client.clone())
                .list_metadata(&named)
                .await;
            let found =
                found.context("looking for windlass's ConfigMap; pass --system-namespace")?;
            namespace = found.iter().find_map(ResourceExt::namespace);
        }
        Ok(namespace)
    }

    /// `None` until the daemon has had something to store.
    pub async fn daemon_namespace(&self, client: &Client) -> anyhow::Result<Option<String>> {
        match self.namespace_of(client, CONFIG_MAP).await? {
            None => self.namespace_of(client, journal::PENDING).await,
            found => Ok(found),
        }
    }

    async fn stored(
        &self,
        client: &Client,
    ) -> anyhow::Result<(StoredState, Vec<PodWait>, Journal)> {
        let Some(namespace) = self.daemon_namespace(client).await? else {
            return Ok(Default::default());
        };
        let api = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
        if self.system_namespace.is_some()
            && api
                .get_metadata_opt(CONFIG_MAP)
                .await
                .is_ok_and(|it| it.is_none())
        {
            warn(format!(
                "windlass has stored nothing in namespace {namespace}. If it runs in another, \
                 this lacks its prices, pauses and journal; check --system-namespace"
            ));
        }
        let past = async {
            match self.with_journal {
                true => Journal::fetch(&api).await,
                false => Ok(Journal::default()),
            }
        };
        tokio::try_join!(StoredState::fetch(&api), journal::fetch_pending(&api), past)
    }
}

fn time(event: &Event) -> Timestamp {
    let time = event
        .last_timestamp
        .as_ref()
        .or(event.metadata.creation_timestamp.as_ref());
    time.map(|time| time.0).unwrap_or_default()
}

fn by_subject(event: Event) -> (String, EventRecord) {
    let record = EventRecord {
        time: time(&event),
        kind: event.involved_object.kind.unwrap_or_default(),
        subject: event.involved_object.name.unwrap_or_default(),
        reason: event.reason.unwrap_or_default(),
        message: event.message.unwrap_or_default(),
    };
    (event.involved_object.uid.unwrap_or_default(), record)
}

impl ClusterView {
    pub fn claims(&self) -> impl Iterator<Item = &NodeClaim> {
        let claims = self.snapshot.claims.iter().map(Arc::as_ref);
        claims.filter(|claim| claim.spec.node_class_ref.is_ours())
    }

    pub fn pools(&self) -> impl Iterator<Item = &NodePool> {
        let pools = self.snapshot.pools.iter().map(Arc::as_ref);
        pools.filter(|pool| pool.class_ref().is_ours())
    }

    pub fn claim(&self, name: &str) -> Option<&NodeClaim> {
        self.claims()
            .find(|claim| claim.metadata.name.as_deref() == Some(name))
    }

    /// What the machines cost, at the prices that the daemon last stored.
    pub fn bill(&self) -> Bill {
        let snapshot = &self.snapshot;
        let region = self.claims().find_map(|claim| claim.label(labels::REGION));
        let commitments =
            Commitments::new(&snapshot.commitments, region.unwrap_or_default(), self.now);
        let price = |claim: &NodeClaim| self.stored.prices.get(&price_key(claim)?).copied();
        Bill::new(
            billed(&snapshot.claims),
            &snapshot.pools,
            &commitments,
            price,
        )
    }

    /// The buffers that have room on this claim's node.
    pub fn buffers_on(&self, claim: &NodeClaim) -> Vec<&str> {
        let rooms = self.stored.buffers.iter();
        let here = rooms.filter(|(_, room)| room.nodes.contains(&claim.name_any()));
        here.map(|(name, _)| name.as_str()).collect()
    }

    /// Tells of each claim why it stays or goes.
    pub fn disruption(&self) -> DisruptionStatuses<'_> {
        let buffered = self.stored.buffers.values().flat_map(|room| &room.nodes);
        DisruptionStatuses::new(&self.snapshot, buffered, self.now)
    }

    pub fn events_of(&self, uid: &str) -> &[EventRecord] {
        self.events.get(uid).map_or(&[], Vec::as_slice)
    }
}
