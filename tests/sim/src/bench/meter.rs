//! What a daemon takes of Azure, and of its machine as the kernel counts it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::Daemon;
use crate::azure::{Operation, RequestRecord};

/// How long a probe may take, as in the Helm chart.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_EVERY: Duration = Duration::from_secs(2);
const SCRAPE_EVERY: Duration = Duration::from_secs(30);

/// Resource Manager calls of every kind, those answered with 429 included.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Calls {
    pub all: usize,
    pub throttled: usize,
    pub by_operation: BTreeMap<Operation, usize>,
}

impl Calls {
    pub fn of(requests: &[RequestRecord]) -> Self {
        let mut calls = Self {
            all: requests.len(),
            ..Self::default()
        };
        for request in requests {
            calls.throttled += usize::from(request.status == 429);
            *calls.by_operation.entry(request.operation).or_default() += 1;
        }
        calls
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub resident_mib: f64,
    /// Since the process began.
    pub peak_mib: f64,
    /// Since the process began.
    pub cpu_seconds: f64,
}

impl Usage {
    pub fn of(daemon: &Daemon) -> Result<Self> {
        daemon.ensure_running()?;
        Self::of_process(daemon.pid())
    }

    pub fn of_process(pid: u32) -> Result<Self> {
        let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}"));
        let (status, stat) = (read("status")?, read("stat")?);
        let mib = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key))?;
            Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
        };
        // User and system time are the 12th and 13th fields after the command's name.
        let fields = stat.rsplit(')').next().unwrap_or_default();
        let ticks = fields.split_whitespace().skip(11).take(2);
        let ticks: f64 = ticks.map(str::parse::<f64>).sum::<Result<_, _>>()?;
        Ok(Self {
            resident_mib: mib("VmRSS:").context("no resident size")?,
            peak_mib: mib("VmHWM:").context("no peak size")?,
            cpu_seconds: ticks / rustix::param::clock_ticks_per_second() as f64,
        })
    }
}

/// Runs `work` while a kubelet probes the daemon and a Prometheus scrapes it. Fails if either does.
pub async fn attended<T>(daemon: &Daemon, work: impl Future<Output = Result<T>>) -> Result<T> {
    let visit = async |path: &str, every, within| -> Result<Infallible> {
        loop {
            let answer = timeout(within, daemon.probe(path)).await;
            answer.with_context(|| format!("{path} took over {within:?}"))??;
            sleep(every).await;
        }
    };
    let Err(error) = tokio::select! {
        done = work => return done,
        failed = visit("/healthz", PROBE_EVERY, PROBE_TIMEOUT) => failed,
        failed = visit("/readyz", PROBE_EVERY, PROBE_TIMEOUT) => failed,
        failed = visit("/metrics", SCRAPE_EVERY, SCRAPE_EVERY / 3) => failed,
    };
    Err(error)
}

/// ` met` or ` MISSED`, after the limit; nothing if there is none.
pub fn verdict(figure: f64, limit: Option<f64>) -> String {
    limit.map_or_else(String::new, |limit| {
        format!("{limit} {}", if figure <= limit { "met" } else { "MISSED" })
    })
}
