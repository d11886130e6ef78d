//! The AKSNodeClass controller: keeps each class's finalizer, hash and status.

mod cache;
pub mod decide;
mod reconcile;
mod settings;
mod sources;
pub(super) mod subnet_sizes;

use std::sync::Arc;

use kube::ResourceExt;

pub(super) use self::reconcile::judge;
use self::reconcile::reconcile;
pub use self::settings::Settings;
pub(super) use self::sources::Sources;
use super::Context;
use crate::cluster::Change;
use crate::cluster::queue::Queue;

const CONCURRENCY: usize = 4;

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let queue = Queue::new("nodeclass");
    let listening = queue.clone();
    ctx.cluster.on_change(move |cluster, change| match change {
        Change::Class(delta) => delta
            .new
            .iter()
            .for_each(|class| listening.add(class.name_any())),
        Change::Claim(delta) if delta.new.is_none() => {
            let classes = delta
                .old
                .iter()
                .filter_map(|claim| cluster.classes.get(&claim.spec.node_class_ref.name));
            classes
                .filter(|class| class.is_deleting())
                .for_each(|class| listening.add(class.name_any()));
        }
        _ => {}
    });
    let (cluster, waking) = (ctx.cluster.clone(), queue.clone());
    let queue_all = move || {
        cluster
            .classes
            .all()
            .iter()
            .for_each(|class| waking.add(class.name_any()))
    };
    queue_all();

    let sources = Arc::new(Sources::new(ctx.clone(), Arc::new(queue_all)));
    queue
        .run(CONCURRENCY, |name| {
            reconcile(ctx.clone(), sources.clone(), name)
        })
        .await
}
