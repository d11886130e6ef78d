//! A watch and its store, for objects that only one part of the daemon reads.

use std::fmt::Debug;
use std::sync::Arc;

use futures::StreamExt;
use kube::core::{DeserializeGuard, NamespaceResourceScope};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::store::{Delta, Store};
use super::stream::{WatchEvents, events};

/// Keeps a `T` for each object of kind `K`, while [`Self::list`] or [`Self::follow`] is awaited.
pub struct WatchCache<K, T> {
    pub store: Arc<Store<T>>,
    events: WatchEvents<DeserializeGuard<K>>,
    trim: Box<dyn Fn(K) -> T + Send>,
}

impl<K, T: PartialEq> WatchCache<K, T>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    pub fn new(
        client: Client,
        config: watcher::Config,
        trim: impl Fn(K) -> T + Send + 'static,
    ) -> Self {
        Self::of(Api::all(client), config, trim)
    }

    /// Watches one object, which needs no permission beyond its name.
    pub fn named(
        client: Client,
        (namespace, name): (&str, &str),
        trim: impl Fn(K) -> T + Send + 'static,
    ) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        let only = watcher::Config::default().fields(&format!("metadata.name={name}"));
        Self::of(Api::namespaced(client, namespace), only, trim)
    }

    fn of(
        api: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        trim: impl Fn(K) -> T + Send + 'static,
    ) -> Self {
        Self {
            store: Arc::new(Store::new()),
            events: events(api, config),
            trim: Box::new(trim),
        }
    }

    /// Follows the watch to the end of its next complete list. False if the watch ended instead.
    pub async fn list(&mut self, mut on_change: impl FnMut(Delta<T>)) -> bool {
        while let Some(event) = self.events.next().await {
            let listed = matches!(event, Ok(Event::InitDone));
            match event {
                Ok(event) => {
                    let trim = |object: DeserializeGuard<K>| {
                        object.0.map(&self.trim).map_err(|invalid| invalid.error)
                    };
                    self.store
                        .apply(event, trim)
                        .into_iter()
                        .for_each(&mut on_change);
                }
                Err(error) => {
                    tracing::warn!(kind = &*K::kind(&()), %error, "watch failed, will retry")
                }
            }
            if listed {
                return true;
            }
        }
        false
    }

    /// Follows the watch for ever.
    pub async fn follow(mut self, mut on_change: impl FnMut(Delta<T>)) -> anyhow::Result<()> {
        while self.list(&mut on_change).await {}
        anyhow::bail!("the watch of {} ended", K::plural(&()))
    }
}
