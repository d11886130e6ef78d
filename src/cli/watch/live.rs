//! Keeps a [`ClusterView`] up to date by watches.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::task::JoinSet;

use crate::api::NodePool;
use crate::cli::view::{ClusterArgs, ClusterView, connect};
use crate::cluster::{Cluster, Extras, Store, WatchCache};
use crate::controllers::journal::{PENDING, PodWait, read_pending};
use crate::controllers::stored_state::{CONFIG_MAP, StoredState};

pub struct Live {
    cluster: Arc<Cluster>,
    stored: Arc<Store<StoredState>>,
    pending: Arc<Store<Vec<PodWait>>>,
    _watches: JoinSet<Result<()>>,
}

impl Live {
    /// Returns once everything has been listed.
    pub async fn start(source: &ClusterArgs) -> Result<Self> {
        let listed = async { Self::list(source, connect().await?).await };
        source.in_time(listed).await
    }

    async fn list(source: &ClusterArgs, client: Client) -> Result<Self> {
        // A watch would try again in silence, so one request of each kind first shows what is wrong.
        let one = kube::api::ListParams::default().limit(1);
        let pools = Api::<NodePool>::all(client.clone())
            .list_metadata(&one)
            .await;
        pools.context("listing NodePools; `windlass doctor` checks the cluster and the CRDs")?;
        let namespace = source.daemon_namespace(&client).await?;
        let namespace = namespace.as_deref();
        let decode = |map: ConfigMap| StoredState::decode(&map.data.unwrap_or_default());
        let mut stored = config_map(&client, namespace, CONFIG_MAP, decode).await?;
        let mut pending = config_map(&client, namespace, PENDING, read_pending).await?;
        // The watches list in pages, which takes too long for the first frame.
        let extras = Extras {
            pods: true,
            workloads: false,
        };
        let read = Cluster::read(&client, extras, source.timeout);
        let cluster = tokio::join!(read, stored.list(drop), pending.list(drop)).0?;
        let mut watches = JoinSet::new();
        watches.spawn(cluster.watch(&client));
        let stores = (stored.store.clone(), pending.store.clone());
        watches.spawn(stored.follow(drop));
        watches.spawn(pending.follow(drop));
        Ok(Self {
            cluster,
            stored: stores.0,
            pending: stores.1,
            _watches: watches,
        })
    }

    pub fn is_stale(&self) -> bool {
        self.cluster.is_stale()
    }

    pub fn view(&self) -> ClusterView {
        let stored = self
            .stored
            .all()
            .pop()
            .map(Arc::unwrap_or_clone)
            .unwrap_or_default();
        let mut snapshot = self.cluster.snapshot();
        snapshot.pauses = Arc::new(stored.pauses.clone());
        let pending = self.pending.all();
        let pending = pending.iter().flat_map(|waits| waits.iter());
        ClusterView {
            now: Timestamp::now(),
            snapshot,
            stored,
            pending: pending.map(|it| (it.pod.clone(), it.clone())).collect(),
            ..ClusterView::default()
        }
    }
}

/// Without a namespace, the daemon has had nothing to store yet, and all are watched.
async fn config_map<T: PartialEq + Send + Sync + 'static>(
    client: &Client,
    namespace: Option<&str>,
    name: &str,
    decode: fn(ConfigMap) -> T,
) -> Result<WatchCache<ConfigMap, T>> {
    let named = format!("metadata.name={name}");
    let Some(namespace) = namespace else {
        let everywhere = watcher::Config::default().fields(&named);
        return Ok(WatchCache::new(client.clone(), everywhere, decode));
    };
    let one = kube::api::ListParams::default().fields(&named);
    let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let listed = maps.list_metadata(&one).await;
    listed.with_context(|| format!("listing ConfigMap {name}"))?;
    Ok(WatchCache::named(client.clone(), (namespace, name), decode))
}
