//! The task that lists and watches one kind for [`Cluster`].

use std::sync::Arc;

use futures::StreamExt;
use kube::Resource;
use kube::runtime::watcher::{self, Event};
use tokio::time::Instant;

use super::stream::WatchEvents;
use super::trimmed::Trimmed;
use super::{Cached, Cluster};
use crate::api::CapacityBuffer;

/// When a kind is watched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// Nothing is decided without it.
    Always,
    /// While its CRD is missing or we may not list it, there are taken to be no such objects.
    IfServed,
    /// As `IfServed`, but only once a buffer or a setting calls for it, since there can be many.
    OnDemand,
}

/// Marks the kind as not listed yet, and returns the task that lists and then watches it.
pub(super) fn follow<K>(
    cluster: Arc<Cluster>,
    events: impl Fn() -> WatchEvents<Trimmed<K>> + Send + Sync,
    need: Need,
) -> impl Future<Output = ()>
where
    K: Cached + Resource<DynamicType = ()>,
{
    let kind = K::kind(&()).into_owned();
    mark_unlisted(&cluster, &kind);
    let mut relist = cluster.relist.subscribe();
    cluster
        .listed_since
        .send_modify(|kinds| _ = kinds.insert(kind.clone(), None));
    async move {
        loop {
            let asked = *relist.borrow_and_update();
            let watch = async {
                if need == Need::OnDemand && K::store(&cluster).size() == 0 {
                    await_demand(&cluster, &kind, asked).await;
                }
                keep_current(&cluster, &kind, need, events()).await;
            };
            tokio::select! {
                () = watch => return,
                _ = relist.changed() => {}
            }
        }
    }
}

fn mark_unlisted(cluster: &Cluster, kind: &str) {
    (cluster.unsynced)
        .send_modify(|kinds| drop(kinds.insert(kind.to_owned(), "not listed yet".into())));
}

fn mark_listed(cluster: &Cluster, kind: &str, since: Instant) {
    (cluster.unsynced).send_if_modified(|kinds| kinds.remove(kind).is_some());
    (cluster.listed_since).send_modify(|kinds| _ = kinds.insert(kind.to_owned(), Some(since)));
}

/// Waits until something needs the kind. Meanwhile it counts as listed, once the buffers are: a
/// buffer whose workload is not known yet would look empty, and lose its nodes.
async fn await_demand(cluster: &Cluster, kind: &str, asked: Instant) {
    let (mut listed, mut changes) = (
        cluster.listed_since.subscribe(),
        cluster.buffers_changed.subscribe(),
    );
    let buffers = CapacityBuffer::kind(&());
    // The senders live as long as `cluster`.
    _ = listed
        .wait_for(|kinds| kinds.get(&*buffers) >= Some(&Some(asked)))
        .await;
    let is_needed = || {
        cluster.watches_workloads
            || cluster
                .buffers
                .all()
                .iter()
                .any(|it| it.source_kind() == kind)
    };
    if !is_needed() {
        mark_listed(cluster, kind, asked);
        while !is_needed() {
            _ = changes.changed().await;
        }
        mark_unlisted(cluster, kind);
    }
}

async fn keep_current<K>(
    cluster: &Cluster,
    kind: &str,
    need: Need,
    mut events: WatchEvents<Trimmed<K>>,
) where
    K: Cached + Resource<DynamicType = ()>,
{
    let began = Instant::now();
    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => event,
            Err(error) if need != Need::Always && is_not_served(cluster, kind, &error) => {
                mark_listed(cluster, kind, began);
                continue;
            }
            Err(error) => {
                report(cluster, kind, &error);
                continue;
            }
        };
        let listed = matches!(event, Event::InitDone);
        for delta in K::store(cluster).apply(event, |object| object.kept) {
            cluster.notify_listeners(K::change(delta));
        }
        if listed {
            cluster.forbidden.write().remove(kind);
            mark_listed(cluster, kind, began);
        }
    }
}

/// Whether the kind's CRD is missing or its list is forbidden. The latter is recorded, and logged
/// once.
fn is_not_served(cluster: &Cluster, kind: &str, error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status)) if status.code == 403 => {
            let refusal = status.message.clone();
            if cluster
                .forbidden
                .write()
                .insert(kind.to_owned(), refusal)
                .is_none()
            {
                tracing::warn!(
                    kind,
                    error = status.message,
                    "ignoring a kind that may not be listed"
                );
            }
            true
        }
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => status.code == 404,
        _ => false,
    }
}

/// Logs a failed list or watch, and records it for [`Cluster::is_stale`] and [`Cluster::blockers`].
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

    use super::super::stream::LONGEST_RETRY;
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_view_is_stale_while_a_watch_is_refused_but_not_when_one_is_cut() {
        let cluster = Cluster::new(false);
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
