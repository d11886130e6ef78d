//! Tracks which hosts take pods, in a form that is cheap to copy for each solve.

use itertools::Itertools;

use super::{Host, HostState};
use crate::api::Resources;

#[derive(Clone)]
pub struct OpenHosts {
    open: Vec<bool>,
    /// An upper bound on each open host's free CPU and memory, in one array so that it is fast to
    /// search.
    free: Vec<(i64, i64)>,
    /// The open hosts that are in flight.
    pub in_flight: Vec<usize>,
}

impl OpenHosts {
    pub fn new(hosts: &[Host], takes_pods: impl Fn(&Host) -> bool) -> Self {
        let open = hosts.iter().map(takes_pods).collect_vec();
        let all = || hosts.iter().zip(&open);
        let free = all().map(|(host, open)| if *open { amounts(&host.free) } else { (0, 0) });
        let in_flight = all().positions(|(host, open)| *open && host.state == HostState::InFlight);
        Self {
            free: free.collect(),
            in_flight: in_flight.collect(),
            open,
        }
    }

    #[inline]
    pub fn has(&self, host: usize) -> bool {
        self.open[host]
    }

    pub fn close(&mut self, host: usize) {
        (self.open[host], self.free[host]) = (false, (0, 0));
        self.in_flight.retain(|other| *other != host);
    }

    /// Records what a host has left after it was given a pod.
    pub fn shrink(&mut self, host: usize, free: &Resources) {
        self.free[host] = amounts(free);
    }

    /// The first host, from `start` on, that may have the CPU and memory.
    pub fn first_candidate(&self, start: usize, requests: &Resources) -> Option<usize> {
        let fits = |free: &(i64, i64)| (requests.cpu <= free.0) & (requests.memory <= free.1);
        Some(start + self.free.get(start..)?.iter().position(fits)?)
    }
}

fn amounts(free: &Resources) -> (i64, i64) {
    match free.pods {
        ..=0 => (0, 0),
        _ => (free.cpu.max(0), free.memory.max(0)),
    }
}
