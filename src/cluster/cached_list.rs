//! Lists a kind in one reply from the API server's cache, which takes the server half the work of
//! paging through etcd.
//!
//! The reply is parsed as it arrives, since a command may share the daemon's memory limit.

use std::fmt::Debug;
use std::pin::pin;

use anyhow::{Context as _, Result, ensure};
use futures::{AsyncRead, AsyncReadExt, StreamExt, stream};
use kube::api::ListParams;
use kube::core::Request;
use kube::runtime::watcher::Event;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use super::stream::{WatchEvents, events};

/// How many bytes are read between two rounds of parsing.
const CHUNK: u64 = 1 << 18;
const ITEMS: &[u8] = br#""items":["#;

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
    read_items(pin!(body), CHUNK).await
}

/// The items of a list as the API server writes it. They are parsed from memory, since serde_json
/// reads a stream byte by byte, which takes several times as long.
async fn read_items<K: DeserializeOwned>(
    mut body: impl AsyncRead + Unpin,
    chunk: u64,
) -> Result<Vec<K>> {
    let (mut buffer, mut items) = (Vec::new(), Vec::new());
    (&mut body).take(chunk).read_to_end(&mut buffer).await?;
    let start = buffer.windows(ITEMS.len()).position(|it| it == ITEMS);
    let mut at = start.context("the reply is no list")? + ITEMS.len();
    loop {
        let rest = &buffer[at..];
        let mut objects = serde_json::Deserializer::from_slice(rest).into_iter();
        match rest.first() {
            Some(b']') => return Ok(items),
            Some(b',' | b'\n') => at += 1,
            _ => match objects.next() {
                Some(Ok(item)) => {
                    items.push(item);
                    at += objects.byte_offset();
                }
                Some(Err(error)) if !error.is_eof() => return Err(error.into()),
                _ => {
                    buffer.drain(..std::mem::take(&mut at));
                    let read = (&mut body).take(chunk).read_to_end(&mut buffer).await?;
                    ensure!(read > 0, "the list is cut short");
                }
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[tokio::test]
    async fn a_list_reads_the_same_in_chunks_of_any_size_and_never_in_part() {
        let items = [
            json!({"a": "],é\"", "items": [-1.5e3, null, true]}),
            json!({}),
            json!({"b": {}}),
        ];
        let [a, b, c] = &items;
        let text = format!("{{\"kind\":\"L\",\"items\":[{a}\n,{b},{c}\n]}}");
        for chunk in 21..=text.len() as u64 {
            assert_eq!(
                read_items::<Value>(text.as_bytes(), chunk).await.unwrap(),
                items
            );
        }
        for end in 0..text.len() - 1 {
            let part = read_items::<Value>(&text.as_bytes()[..end], 30).await;
            assert!(part.is_err(), "{end}");
        }
    }
}
