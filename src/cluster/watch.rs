//! Follows one kind.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::store::{Source, Stamp};
use super::trimmed::Trimmed;
use super::{Cached, Cluster, keep};
use crate::arm::Backoff;

/// Objects in a list page. Each kind's page is held whole while it is read, in several copies, and
/// those make the peak of memory at a start.
pub(super) const PAGE: u32 = 100;
const LONGEST_WAIT: Duration = Duration::from_secs(15);
/// The longest wait, and then an attempt that runs into a timeout.
pub(super) const LONGEST_RETRY: Duration = Duration::from_secs(120);

/// Marks the kind as awaited at once, and returns the task that lists and then watches it.
pub(super) fn follow<K>(cluster: Arc<Cluster>, client: Client) -> impl Future<Output = ()>
where
    K: Cached + Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let kind = K::kind(&()).into_owned();
    cluster
        .unsynced
        .send_modify(|kinds| drop(kinds.insert(kind.clone(), "not listed yet".into())));
    async move {
        let api = Api::<Trimmed<K>>::all(client);
        let events = watcher(api, watcher::Config::default().page_size(PAGE)).boxed();
        keep_up(&cluster, &kind, events).await;
    }
}

/// kube's own back-off starts afresh with each attempt at a list, and so would never slow down.
async fn keep_up<K: Cached>(
    cluster: &Cluster,
    kind: &str,
    mut events: impl Stream<Item = watcher::Result<Event<Trimmed<K>>>> + Unpin,
) {
    let mut backoff = Backoff::new(Duration::from_millis(800), LONGEST_WAIT);
    let mut failed_at = Instant::now();
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => {
                if !matches!(event, Event::Init | Event::InitApply(_)) {
                    backoff.reset();
                }
                apply(cluster, kind, event);
            }
            Err(error) => {
                // A watch on a kind that never changes succeeds without a word.
                if std::mem::replace(&mut failed_at, Instant::now()).elapsed() > LONGEST_RETRY {
                    backoff.reset();
                }
                report(cluster, kind, &error);
                tokio::time::sleep(backoff.next_wait()).await;
            }
        }
    }
}

fn apply<K: Cached>(cluster: &Cluster, kind: &str, event: Event<Trimmed<K>>) {
    let store = K::store(cluster);
    let forget = |stamp| {
        store
            .remove(stamp)
            .into_iter()
            .for_each(|delta| cluster.announce(K::change(delta)))
    };
    match event {
        Event::Apply(object) | Event::InitApply(object) => match object.kept {
            Ok(kept) => keep::<K>(cluster, Stamp::of(&object.identity), kept, Source::Watch),
            // Acting on an older copy would be acting against what the user last wrote.
            Err(error) => {
                let name = &object.identity.name;
                tracing::error!(kind, name, error, "cannot read an object; leaving it alone");
                forget(Stamp::of(&object.identity));
            }
        },
        Event::Delete(object) => forget(Stamp::of(object.meta())),
        Event::Init => store.begin_listing(),
        Event::InitDone => {
            for delta in store.end_listing() {
                cluster.announce(K::change(delta));
            }
            cluster
                .unsynced
                .send_if_modified(|kinds| kinds.remove(kind).is_some());
        }
    }
}

fn report(cluster: &Cluster, kind: &str, error: &watcher::Error) {
    let why = match error {
        // The server has dropped the history that we would resume from; a new list follows.
        watcher::Error::WatchError(status) if status.code == 410 => return,
        watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
            "its CRD is not installed; run `windlass crds | kubectl apply --server-side -f -`"
                .to_owned()
        }
        other => other.to_string(),
    };
    // Load balancers cut idle streams, and those resume at once.
    if !matches!(error, watcher::Error::WatchFailed(_)) {
        *cluster.refused_at.write() = Some(Instant::now());
    }
    tracing::warn!(kind, error = why, "watch failed, will retry");
    cluster.unsynced.send_modify(|kinds| {
        kinds
            .get_mut(kind)
            .into_iter()
            .for_each(|known| known.clone_from(&why))
    });
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_list_that_keeps_failing_is_tried_ever_more_seldom() {
        let refusal = || kube::Error::Api(Status::failure("no", "Busy").with_code(429).boxed());
        let attempts = (0..10).flat_map(|_| {
            let failed = watcher::Error::InitialListFailed(refusal());
            [Ok(Event::Init), Err(failed)]
        });
        let (cluster, start) = (Cluster::default(), Instant::now());
        keep_up::<crate::api::NodePool>(&cluster, "NodePool", futures::stream::iter(attempts))
            .await;
        assert!(start.elapsed() > 4 * LONGEST_WAIT);
    }

    #[tokio::test(start_paused = true)]
    async fn the_view_is_stale_while_a_watch_is_refused_but_not_when_one_is_cut() {
        let cluster = Cluster::default();
        let status = |code| Status::failure("no", "Refused").with_code(code).boxed();
        report(&cluster, "Pod", &watcher::Error::WatchError(status(410)));
        report(
            &cluster,
            "Pod",
            &watcher::Error::WatchFailed(kube::Error::Api(status(500))),
        );
        assert!(!cluster.is_stale());

        report(
            &cluster,
            "Pod",
            &watcher::Error::WatchStartFailed(kube::Error::Api(status(403))),
        );
        tokio::time::advance(LONGEST_RETRY / 2).await;
        assert!(cluster.is_stale());
        tokio::time::advance(LONGEST_RETRY).await;
        assert!(!cluster.is_stale());
    }
}
