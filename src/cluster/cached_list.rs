//! Lists a kind in one reply from the API server's cache, which takes the server half the work of
//! paging through etcd.
//!
//! The reply is parsed as it arrives, since a command may share the daemon's memory limit.

use std::fmt::Debug;
use std::io::{self, BufReader, Read};
use std::pin::pin;

use anyhow::Result;
use futures::{AsyncRead, AsyncReadExt, StreamExt, stream};
use kube::api::{ListParams, ObjectList};
use kube::core::Request;
use kube::runtime::watcher::Event;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

use super::stream::{WatchEvents, events};

const BUFFER: usize = 1 << 16;

/// The events of one list, and then no more. If it fails, those of a watch, which says why and tries
/// again.
pub(super) fn listed_once<K>(api: Api<K>) -> WatchEvents<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let list = async move {
        let Ok(objects) = list_cached(api.clone()).await else {
            return events(api, Default::default());
        };
        let objects = objects.into_iter().map(Event::InitApply);
        let all = [Event::Init].into_iter().chain(objects);
        let all = stream::iter(all.chain([Event::InitDone]).map(Ok));
        all.chain(stream::pending()).boxed()
    };
    stream::once(list).flatten().boxed()
}

async fn list_cached<K>(api: Api<K>) -> Result<Vec<K>>
where
    K: Resource + Clone + DeserializeOwned + Send + 'static,
{
    let request = Request::new(api.resource_url()).list(&ListParams::default().match_any())?;
    let body = api.into_client().request_stream(request).await?;
    let runtime = Handle::current();
    let parse = move || {
        let body = BlockingRead(pin!(body), runtime);
        serde_json::from_reader::<_, ObjectList<K>>(BufReader::with_capacity(BUFFER, body))
    };
    Ok(tokio::task::spawn_blocking(parse).await??.items)
}

struct BlockingRead<R>(R, Handle);

impl<R: AsyncRead + Unpin> Read for BlockingRead<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.block_on(self.0.read(buffer))
    }
}
