//! `windlass explain`: why an object waits or stays, and how it got there.

mod explanation;
mod node;
mod nodepool;
mod pod;
mod pools;
mod subjects;
mod target;
#[cfg(test)]
mod tests;

use self::target::Target;
use super::output::Output;
use super::view::ClusterArgs;

#[derive(clap::Args)]
pub struct Args {
    /// KIND/NAME, where KIND is pod, node, nodeclaim, nodepool, agentpool or nodegroup
    object: Target,
    /// The pod's namespace; the kubeconfig's current one by default
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    source: ClusterArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn run(mut args: Args) -> anyhow::Result<String> {
    (args.source.with_journal, args.source.with_events) = (true, true);
    let mut view = args.source.read().await?;
    if let Some(namespace) = args.namespace {
        view.namespace = namespace;
    }
    args.output.render(&subjects::explain(&view, &args.object)?)
}
