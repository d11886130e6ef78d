//! The state that outlives the process, in the ConfigMap `windlass-state`.
//!
//! Disruption writes the history of its moves, and pricing the prices in use. Provisioning writes the
//! rest: failed purchases, the real resources of nodes that have joined, and where buffers have room.
//! The pauses and retries that the leader has taken up are noted here too, for the commands to read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::watch;

use super::buffer::room::BufferRoom;
use super::disruption::decide::MoveHistory;
use super::provisioning::failures::Backoffs;
use crate::catalog::{Learned, Price, Unavailable};
use crate::model::Pauses;
use crate::scheduling::UnboundPods;

pub const CONFIG_MAP: &str = "windlass-state";
const UNAVAILABLE: &str = "unavailable.json";
const BACKOFFS: &str = "backoffs.json";
const UNBOUND: &str = "unbound.json";
const LEARNED: &str = "learned.json";
const DISRUPTION: &str = "disruption.json";
const PRICES: &str = "prices.json";
const BUFFERS: &str = "buffers.json";
const PAUSES: &str = "pauses.json";
const RETRIES: &str = "retries.json";
/// Kubernetes's limit for a ConfigMap.
const MAX_BYTES: usize = 1 << 20;
const RETRY: Duration = Duration::from_secs(2);

/// The ConfigMap's entries, decoded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredState {
    pub unavailable: Unavailable,
    pub backoffs: Backoffs,
    pub unbound: UnboundPods,
    pub learned: Learned,
    pub disruption: MoveHistory,
    /// By [`crate::scheduling::price_key`], for commands that do not call Azure.
    pub prices: BTreeMap<String, Price>,
    /// By `namespace/name`.
    pub buffers: BTreeMap<String, BufferRoom>,
    /// A copy of what the leader obeys. The daemon itself reads [`crate::cluster::Cluster::pauses`].
    pub pauses: Pauses,
    /// A digest of each request to retry that has been carried out, by its key.
    pub retries: BTreeMap<String, String>,
}

impl StoredState {
    pub async fn fetch(api: &Api<ConfigMap>) -> anyhow::Result<Self> {
        let stored = api
            .get_opt(CONFIG_MAP)
            .await
            .with_context(|| format!("reading ConfigMap {CONFIG_MAP}"))?;
        Ok(Self::decode(
            &stored.and_then(|map| map.data).unwrap_or_default(),
        ))
    }

    /// A damaged entry reads as empty: it costs a failed create or an ill-fitting node to learn again.
    pub fn decode(data: &BTreeMap<String, String>) -> Self {
        fn entry<T: DeserializeOwned + Default>(data: &BTreeMap<String, String>, key: &str) -> T {
            let parsed = data.get(key).map(|text| serde_json::from_str(text));
            let warn = |error: &_| tracing::warn!(key, %error, "ignoring a damaged entry of the state ConfigMap");
            parsed
                .and_then(|parsed| parsed.inspect_err(warn).ok())
                .unwrap_or_default()
        }
        Self {
            unavailable: entry(data, UNAVAILABLE),
            backoffs: entry(data, BACKOFFS),
            unbound: entry(data, UNBOUND),
            learned: entry(data, LEARNED),
            disruption: entry(data, DISRUPTION),
            prices: entry(data, PRICES),
            buffers: entry(data, BUFFERS),
            pauses: entry(data, PAUSES),
            retries: entry(data, RETRIES),
        }
    }

    /// An entry that does not fit is left out, so that the API server does not refuse them all.
    /// `learned` comes last: it has no bound, and most of it can be read off the running Nodes again.
    pub fn encode(&self) -> serde_json::Result<BTreeMap<String, String>> {
        let (mut data, mut free) = (BTreeMap::new(), MAX_BYTES);
        for (key, text) in [
            (UNAVAILABLE, serde_json::to_string(&self.unavailable)?),
            (BACKOFFS, serde_json::to_string(&self.backoffs)?),
            (UNBOUND, serde_json::to_string(&self.unbound)?),
            (DISRUPTION, serde_json::to_string(&self.disruption)?),
            (PRICES, serde_json::to_string(&self.prices)?),
            (BUFFERS, serde_json::to_string(&self.buffers)?),
            (PAUSES, serde_json::to_string(&self.pauses)?),
            (RETRIES, serde_json::to_string(&self.retries)?),
            (LEARNED, serde_json::to_string(&self.learned)?),
        ] {
            match free.checked_sub(key.len() + text.len()) {
                Some(left) => {
                    free = left;
                    data.insert(key.to_owned(), text);
                }
                None => tracing::warn!(key, "no room for an entry in the state ConfigMap"),
            }
        }
        Ok(data)
    }

    async fn store(&self, api: &Api<ConfigMap>) -> anyhow::Result<()> {
        let map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "name": CONFIG_MAP },
            "data": self.encode()?,
        });
        api.patch(
            CONFIG_MAP,
            &PatchParams::apply("windlass/state").force(),
            &Patch::Apply(map),
        )
        .await?;
        Ok(())
    }
}

/// The leader's copy of the stored state. Changes apply at once and are saved in the background.
pub struct StateStore {
    api: Api<ConfigMap>,
    current: watch::Sender<Arc<StoredState>>,
    /// What the ConfigMap held when it was loaded.
    loaded: Arc<StoredState>,
}

impl StateStore {
    /// Reads the ConfigMap, trying until it can. Call it after taking the lead.
    pub async fn load(api: Api<ConfigMap>) -> Arc<Self> {
        let loaded = loop {
            match StoredState::fetch(&api).await {
                Ok(state) => break Arc::new(state),
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot start yet"),
            }
            tokio::time::sleep(RETRY).await;
        };
        let current = watch::Sender::new(loaded.clone());
        Arc::new(Self {
            api,
            current,
            loaded,
        })
    }

    pub fn read(&self) -> Arc<StoredState> {
        self.current.borrow().clone()
    }

    /// Edits the state. `edit` tells whether it changed anything.
    pub fn change(&self, edit: impl FnOnce(&mut StoredState) -> bool) {
        self.current
            .send_if_modified(|state| edit(Arc::make_mut(state)));
    }

    /// Replaces one entry of the state, if it differs.
    pub fn set<T: Clone + PartialEq>(
        &self,
        entry: impl FnOnce(&mut StoredState) -> &mut T,
        value: &T,
    ) {
        self.change(|state| {
            let entry = entry(state);
            let differs = entry != value;
            if differs {
                entry.clone_from(value);
            }
            differs
        });
    }

    pub fn changes(&self) -> watch::Receiver<Arc<StoredState>> {
        self.current.subscribe()
    }

    /// Writes each change to the ConfigMap.
    pub(super) async fn save(self: Arc<Self>) -> anyhow::Result<()> {
        let (mut changes, mut stored) = (self.changes(), self.loaded.clone());
        loop {
            let wanted = changes.wait_for(|now| *now != stored).await?.clone();
            match wanted.store(&self.api).await {
                Ok(()) => stored = wanted,
                Err(error) => {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "could not save the state ConfigMap"
                    );
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_too_large_for_a_config_map_does_not_cost_the_others() {
        let pools: BTreeMap<_, _> = (0..20_000)
            .map(|n| (format!("{n:063}"), json!({})))
            .collect();
        let state = StoredState {
            learned: serde_json::from_value(json!({"daemons": pools})).unwrap(),
            ..StoredState::default()
        };
        let data = state.encode().unwrap();
        assert_eq!(
            Vec::from_iter(data.keys()),
            [
                BACKOFFS,
                BUFFERS,
                DISRUPTION,
                PAUSES,
                PRICES,
                RETRIES,
                UNAVAILABLE,
                UNBOUND
            ]
        );
    }
}
