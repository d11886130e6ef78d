//! Plays cluster-autoscaler for one node group, over plaintext gRPC.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use prost::Message;

use crate::process::Port;

const SERVICE: &str = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider";

#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct Size {
    #[prost(int32, tag = "1")]
    nodes: i32,
    #[prost(string, tag = "2")]
    group: String,
}

#[derive(Message)]
struct Members {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Named>,
    #[prost(string, tag = "2")]
    group: String,
}

pub struct Autoscaler {
    pub port: Port,
    group: String,
    http: reqwest::Client,
}

impl Autoscaler {
    pub fn new(group: &str) -> Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .http2_prior_knowledge()
            .timeout(Duration::from_secs(5));
        Ok(Self {
            port: Port::reserve()?,
            group: group.to_owned(),
            http: http.build()?,
        })
    }

    pub async fn target(&self) -> Result<usize> {
        self.call::<()>("Refresh", ()).await?;
        let size: Size = self.call("NodeGroupTargetSize", self.name()).await?;
        Ok(size.nodes.try_into()?)
    }

    /// Asks for the nodes that are missing, or names those that are too many.
    pub async fn resize(&self, wanted: usize) -> Result<()> {
        let (target, group) = (self.target().await?, self.group.clone());
        if wanted > target {
            let nodes = (wanted - target).try_into()?;
            return self
                .call("NodeGroupIncreaseSize", Size { nodes, group })
                .await;
        }
        let Members { mut nodes, .. } = self.call("NodeGroupNodes", self.name()).await?;
        nodes.truncate(target - wanted);
        if nodes.is_empty() {
            return Ok(());
        }
        self.call("NodeGroupDeleteNodes", Members { nodes, group })
            .await
    }

    fn name(&self) -> Named {
        Named {
            id: self.group.clone(),
        }
    }

    async fn call<T: Message + Default>(&self, method: &str, request: impl Message) -> Result<T> {
        // A flag for compression, the length, and the message.
        let length = u32::try_from(request.encoded_len())?.to_be_bytes();
        let frame = [&[0][..], &length, &request.encode_to_vec()].concat();
        let url = format!("http://{}/{SERVICE}/{method}", self.port.address());
        let request = self
            .http
            .post(url)
            .header("content-type", "application/grpc");
        let reply = request.body(frame).send().await?;
        if let Some(refusal) = reply.headers().get("grpc-message") {
            bail!("{method}: {refusal:?}");
        }
        let frame = reply.bytes().await?;
        Ok(T::decode(frame.get(5..).context("an empty reply")?)?)
    }
}
