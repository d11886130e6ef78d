//! The faults that the chaos run and the soak deal to a daemon.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::azure::{Fault, FaultKind, Step};
use crate::harness::{Daemon, Testbed};

/// A fault in Azure expires, so that faults do not pile up while the daemon is quiet.
const FAULT_LASTS: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug)]
pub enum Blow {
    /// SIGKILL, now.
    Kill,
    /// SIGKILL, right after one of the next few writes.
    KillAfterWrite,
    RestartApiServer,
    Azure(FaultKind),
}

/// With their weights.
pub const BLOWS: [(Blow, u32); 15] = [
    (Blow::Kill, 5),
    (Blow::KillAfterWrite, 10),
    (Blow::RestartApiServer, 1),
    (Blow::Azure(FaultKind::Throttle), 8),
    (Blow::Azure(FaultKind::ArmThrottle), 4),
    (Blow::Azure(FaultKind::ServerError), 12),
    (Blow::Azure(FaultKind::GatewayError), 8),
    (Blow::Azure(FaultKind::ErrorAfterWrite), 8),
    (Blow::Azure(FaultKind::LoseReply), 10),
    (Blow::Azure(FaultKind::LoseRequest), 8),
    (Blow::Azure(FaultKind::Hang), 4),
    (Blow::Azure(FaultKind::HangAfterWrite), 4),
    (Blow::Azure(FaultKind::Slow), 6),
    (Blow::Azure(FaultKind::Conflict), 4),
    (Blow::Azure(FaultKind::ExpiredToken), 8),
];

impl Blow {
    pub fn kills(self) -> bool {
        matches!(self, Self::Kill | Self::KillAfterWrite)
    }
}

pub struct Storm<'a> {
    bed: &'a Testbed,
    pub daemon: Daemon,
    pub dice: StdRng,
    /// Faults in Azure are counted from its own record.
    dealt: BTreeMap<String, usize>,
}

impl<'a> Storm<'a> {
    pub fn new(bed: &'a Testbed, daemon: Daemon, seed: u64) -> Self {
        Self {
            bed,
            daemon,
            dice: StdRng::seed_from_u64(seed),
            dealt: BTreeMap::new(),
        }
    }

    /// Faults that struck, by kind. One that found nothing to strike is not counted.
    pub fn struck(&self) -> BTreeMap<String, usize> {
        let mut struck = self.dealt.clone();
        for request in self.bed.azure.requests() {
            if let Some(kind) = request.fault {
                *struck.entry(kind.to_string()).or_default() += 1;
            }
        }
        struck
    }

    /// How many machines have been created.
    pub fn machines(&self) -> usize {
        let changes = self.bed.azure.changes();
        changes.iter().filter(|it| it.step == Step::Created).count()
    }

    pub fn draw(&mut self) -> Result<Blow> {
        Ok(BLOWS
            .choose_weighted(&mut self.dice, |(_, weight)| *weight)?
            .0)
    }

    pub async fn deal(&mut self, blow: Blow) -> Result<()> {
        match blow {
            Blow::Kill => {
                self.revive()?;
                self.daemon.respawn()?;
                self.count("kill");
            }
            Blow::KillAfterWrite => {
                self.revive()?;
                self.daemon.kill_after_writes(self.dice.random_range(1..=6));
            }
            Blow::RestartApiServer => {
                self.bed.control_plane.restart_api_server().await?;
                self.count("api-server-restart");
            }
            Blow::Azure(kind) => {
                let fault = Fault::new(kind).count(1).delay(Duration::from_secs(1));
                self.bed.azure.add_fault(fault.lasting(FAULT_LASTS));
            }
        }
        Ok(())
    }

    fn count(&mut self, kind: &str) {
        *self.dealt.entry(kind.to_owned()).or_default() += 1;
    }

    /// Starts the daemon again if a tripwire killed it. Any other end is a failure.
    pub fn revive(&mut self) -> Result<()> {
        if self.daemon.exited().is_some() {
            if self.daemon.fatal_write().is_none() {
                return self.daemon.ensure_running();
            }
            self.count("kill-after-write");
            self.daemon.respawn()?;
        }
        Ok(())
    }

    /// Withdraws every fault that has yet to strike, and leaves the daemon running.
    pub fn calm(&mut self) -> Result<()> {
        self.bed.azure.clear_faults();
        if self.daemon.fatal_write().is_some() {
            self.count("kill-after-write");
            self.daemon.respawn()?;
        }
        Ok(())
    }

    /// Fails if a promise has been broken that no waiting will mend.
    pub async fn audit_so_far(&self) -> Result<()> {
        let mut findings = self.bed.findings().await?;
        findings.retain(|finding| !finding.rule.may_pass());
        ensure!(
            findings.is_empty(),
            "the auditor finds:\n{}",
            crate::audit::report(&findings)
        );
        Ok(())
    }
}
