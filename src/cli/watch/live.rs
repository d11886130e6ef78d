//! Keeps a [`ClusterView`] up to date by watches, so that each kind is listed only once.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Event};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use tokio::task::JoinSet;

use crate::api::NodePool;
use crate::cli::view::{ClusterArgs, ClusterView, EventRecord, by_subject, connect};
use crate::cluster::events::COMPONENT;
use crate::cluster::{Cluster, Store, WatchCache};
use crate::controllers::stored_state::{CONFIG_MAP, StoredState};

/// An Event with its resource version, which orders those of the same second, and its subject's UID.
type KeptEvent = (Option<u64>, (String, EventRecord));

pub struct Live {
    cluster: Arc<Cluster>,
    stored: Arc<Store<StoredState>>,
    events: Arc<Store<KeptEvent>>,
    _watches: JoinSet<Result<()>>,
}

impl Live {
    /// Returns once everything has been listed.
    pub async fn start(source: &ClusterArgs) -> Result<Self> {
        let cluster = Arc::new(Cluster::new(false));
        let listed = async { Self::list(source, connect().await?, cluster.clone()).await };
        let lacking = || {
            format!(
                "could not read the cluster in time: {}",
                cluster.blockers().join("; ")
            )
        };
        tokio::time::timeout(source.timeout, listed)
            .await
            .ok()
            .with_context(lacking)?
    }

    async fn list(source: &ClusterArgs, client: Client, cluster: Arc<Cluster>) -> Result<Self> {
        // A watch would try again in silence, so one request of each kind first shows what is wrong.
        let one = kube::api::ListParams::default().limit(1);
        let pools = Api::<NodePool>::all(client.clone())
            .list_metadata(&one)
            .await;
        pools.context("listing NodePools; `windlass doctor` checks the cluster and the CRDs")?;
        let events = Api::<Event>::all(client.clone()).list_metadata(&one).await;
        events.context("listing events")?;
        let namespace = source.namespace_of(&client, CONFIG_MAP).await?;
        let decode = |map: ConfigMap| StoredState::decode(&map.data.unwrap_or_default());
        let named = format!("metadata.name={CONFIG_MAP}");
        let mut stored = match &namespace {
            Some(namespace) => {
                let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
                let listed = maps.list_metadata(&one.fields(&named)).await;
                listed.with_context(|| format!("listing ConfigMap {CONFIG_MAP}"))?;
                WatchCache::named(client.clone(), (namespace, CONFIG_MAP), decode)
            }
            // The daemon has had nothing to store yet.
            None => WatchCache::new(
                client.clone(),
                watcher::Config::default().fields(&named),
                decode,
            ),
        };
        let ours = watcher::Config::default().fields(&format!("source={COMPONENT}"));
        let mut events = WatchCache::new(client.clone(), ours, |event: Event| {
            (
                event.resource_version().and_then(|it| it.parse().ok()),
                by_subject(event),
            )
        });
        let mut watches = JoinSet::new();
        watches.spawn(cluster.watch(&client));
        tokio::join!(cluster.synced(), stored.list(drop), events.list(drop));
        let stores = (stored.store.clone(), events.store.clone());
        watches.spawn(stored.follow(drop));
        watches.spawn(events.follow(drop));
        Ok(Self {
            cluster,
            stored: stores.0,
            events: stores.1,
            _watches: watches,
        })
    }

    pub fn is_stale(&self) -> bool {
        self.cluster.is_stale()
    }

    /// Of the events, it has only those of pods that have no node.
    pub fn view(&self) -> ClusterView {
        let stored = self
            .stored
            .all()
            .pop()
            .map(Arc::unwrap_or_clone)
            .unwrap_or_default();
        let mut snapshot = self.cluster.snapshot();
        snapshot.pauses = Arc::new(stored.pauses.clone());
        let waiting = snapshot.pods.iter().filter(|pod| pod.node_name.is_none());
        let waiting: std::collections::HashSet<_> = waiting.map(|pod| &pod.uid).collect();
        let events = (self.events.all().into_iter())
            .filter(|event| waiting.contains(&event.1.0))
            .sorted_by_key(|event| (event.1.1.time, event.0))
            .map(|event| event.1.clone())
            .into_group_map();
        ClusterView {
            now: Timestamp::now(),
            snapshot,
            stored,
            events,
            ..ClusterView::default()
        }
    }
}
