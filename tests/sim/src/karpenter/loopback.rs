//! Two checks that a Go program stays on loopback.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::Router;
use http::{StatusCode, Uri};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// An HTTP proxy that notes every request and relays none. Go sends it all but loopback's.
pub struct RefusingProxy {
    url: String,
    hosts: Arc<Mutex<Vec<String>>>,
    _server: AbortOnDropHandle<()>,
}

impl RefusingProxy {
    pub async fn start() -> Result<Self> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", socket.local_addr()?);
        let hosts = Arc::<Mutex<Vec<_>>>::default();
        let noted = hosts.clone();
        let refuse = Router::new().fallback(async move |uri: Uri| {
            noted.lock().push(uri.host().unwrap_or("?").to_owned());
            StatusCode::FORBIDDEN
        });
        let server = tokio::spawn(async { drop(axum::serve(socket, refuse).await) });
        Ok(Self {
            url,
            hosts,
            _server: AbortOnDropHandle::new(server),
        })
    }

    pub fn env(&self) -> [(&str, &str); 2] {
        [("HTTP_PROXY", &self.url), ("HTTPS_PROXY", &self.url)]
    }

    pub fn ensure_unused(&self) -> Result<()> {
        let hosts = self.hosts.lock();
        ensure!(hosts.is_empty(), "it tried to leave loopback: {hosts:?}");
        Ok(())
    }
}

/// Catches a listener on every interface, and a client that ignores the proxy while it is connected.
pub(super) fn ensure_local_sockets(pid: u32) -> Result<()> {
    let files = std::fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let inodes: HashSet<_> = files
        .filter_map(|file| {
            let target = std::fs::read_link(file.path()).ok()?;
            let inode = target.to_str()?.strip_prefix("socket:[")?;
            Some(inode.strip_suffix(']')?.to_owned())
        })
        .collect();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        // A kernel without IPv6 lacks two of them.
        let rows = std::fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        let outside: Vec<_> = outside_loopback(&rows, &inodes).collect();
        ensure!(outside.is_empty(), "it has {table} sockets on {outside:?}");
    }
    Ok(())
}

/// The local addresses, other than loopback, of these sockets in one of the kernel's tables.
fn outside_loopback(table: &str, inodes: &HashSet<String>) -> impl Iterator<Item = IpAddr> {
    let own = table.lines().filter_map(|row| {
        let fields: Vec<_> = row.split_whitespace().collect();
        inodes.get(*fields.get(9)?)?;
        // An address is printed as 32-bit words in the host's byte order.
        let words = fields[1].split(':').next()?.as_bytes().chunks(8);
        let words = words.filter_map(|it| u32::from_str_radix(str::from_utf8(it).ok()?, 16).ok());
        let bytes: Vec<_> = words.flat_map(u32::to_ne_bytes).collect();
        let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
        v4.or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()
    });
    own.filter(|address| !address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_proxy_refuses_a_request_and_names_its_host() -> Result<()> {
        let proxy = RefusingProxy::start().await?;
        proxy.ensure_unused()?;
        let client = reqwest::Client::builder().tls_certs_only([]);
        let client = client.proxy(reqwest::Proxy::all(&proxy.url)?).build()?;
        let own = proxy.url.replace("http:", "https:");
        assert!(client.get(own).send().await.is_err());
        assert_eq!(client.get(&proxy.url).send().await?.status(), 403);
        let failure = proxy.ensure_unused().unwrap_err().to_string();
        assert!(
            failure.ends_with(r#"["127.0.0.1", "127.0.0.1"]"#),
            "{failure}"
        );
        Ok(())
    }

    #[test]
    fn only_the_programs_own_sockets_outside_loopback_count() {
        let row =
            |address: &str, inode| format!("0: {address}:1F90 0:0 0A 0:0 0:0 0 0 0 {inode} 1\n");
        let table = [
            row("0100007F", 1),
            row("00000000000000000000000001000000", 1),
            row("0000000000000000FFFF00000100007F", 1),
            row("00000000", 2),
            row("010200C0", 1),
            row("00000000000000000000000000000000", 1),
        ]
        .concat();
        let own = HashSet::from(["1".to_owned()]);
        let found = outside_loopback(&table, &own).map(|it| it.to_string());
        assert_eq!(found.collect::<Vec<_>>(), ["192.0.2.1", "::"]);
    }
}
