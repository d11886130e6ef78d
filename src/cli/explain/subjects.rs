//! Finds the object that is asked about, and has it explained.

use super::explanation::Explanation;
use super::target::{Target, TargetKind};
use super::{node, nodepool, pod, pools};
use crate::cli::view::ClusterView;

pub(super) fn explain(
    view: &ClusterView,
    Target { kind, name }: &Target,
) -> anyhow::Result<Explanation> {
    let mut out = Explanation {
        object: format!("{}/{name}", kind.to_string().to_lowercase()),
        ..Explanation::default()
    };
    match kind {
        TargetKind::Pod => pod::explain(view, name, &mut out),
        TargetKind::Node | TargetKind::NodeClaim => node::explain(view, *kind, name, &mut out),
        TargetKind::NodePool => nodepool::explain(view, name, &mut out),
        TargetKind::AgentPool => pools::agent_pool(view, name, &mut out),
        TargetKind::NodeGroup => pools::node_group(view, name, &mut out),
    }?;
    // Events have whole seconds only, so entries within one second keep their order.
    out.timeline.sort_by_key(|entry| entry.time.as_second());
    Ok(out)
}
