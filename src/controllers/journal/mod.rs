//! The journal: the nodes that have gone, the launches that failed, and the waits of pods. It lies
//! in ConfigMaps, so it outlives Events and restarts. Nothing waits for it, and no decision reads it.
//!
//! | File | Job |
//! |---|---|
//! | `life`, `wait` | What is kept of a node, and of a pod's wait |
//! | `format` | Entries, segments and rings |
//! | `observe`, `recorder`, `write` | Notice what happens, queue it, and store it |
//! | `contents` | Reads it back |

mod contents;
mod format;
mod life;
pub(super) mod observe;
pub(super) mod recorder;
#[cfg(test)]
mod tests;
mod wait;
mod write;

use std::sync::Arc;

use kube::Api;

pub use self::contents::{Journal, fetch_pending, read_pending};
#[cfg(test)]
pub use self::format::Entry;
pub use self::format::PENDING;
pub use self::life::{NodeLife, Remover};
pub use self::wait::{Outlook, PodWait, WaitStep, follow_workloads};
use super::Context;
use crate::telemetry;

/// Listens at once, so that it misses nothing that the other controllers do.
pub fn run(ctx: Arc<Context>) -> impl Future<Output = anyhow::Result<()>> {
    telemetry::controller::started(write::NAME);
    let listener = ctx.clone();
    ctx.cluster
        .on_change(move |_, change| observe::notice(&listener, change));
    for claim in ctx.cluster.claims.all() {
        if claim.is_deleting() {
            observe::record_claim(&ctx, &claim, None);
        }
    }
    async move {
        let api = Api::namespaced(ctx.client.clone(), &ctx.settings.system_namespace);
        let parts = tokio::try_join!(
            write::nodes(&ctx, &api),
            write::ended_waits(&ctx, &api),
            write::pending_waits(&ctx, &api),
        );
        parts.map(drop)
    }
}
