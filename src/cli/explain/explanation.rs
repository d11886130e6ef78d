//! The answer of `windlass explain`, as JSON and as text.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::api::Reason;
use crate::api::bought_for::Fallback;
use crate::api::text::line;
use crate::cli::causes::Diagnosis;
use crate::cli::output::{excerpt, moment, paragraph, span, wrapped_table};
use crate::cli::view::EventRecord;
use crate::controllers::disruption::decide::MoveReport;
use crate::controllers::journal::Remover;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Explanation {
    pub object: String,
    /// One sentence on the object's state.
    pub summary: String,
    /// The same word as in the condition, the event and the metric; absent when nothing is amiss.
    pub reason: Option<String>,
    pub message: Option<String>,
    pub runbook: Option<String>,
    pub details: Vec<String>,
    pub node_claim: Option<String>,
    pub node: Option<String>,
    pub machine: Option<String>,
    pub trace_id: Option<String>,
    pub removal_trace_id: Option<String>,
    /// The move that takes or took it away: what replaces it, at what price, and where each pod goes.
    pub removal: Option<MoveReport>,
    pub removed_by: Option<Remover>,
    /// The offering that its node stands in for.
    pub fallback: Option<Fallback>,
    /// Of a pod: its whole wait for a node, and the parts that add up to that.
    pub waited_seconds: Option<f64>,
    pub wait: Vec<WaitPart>,
    pub timeline: Vec<TimelineEntry>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WaitPart {
    pub start: Timestamp,
    pub end: Timestamp,
    pub seconds: f64,
    pub reason: Option<Reason>,
    pub message: String,
    pub node_claim: Option<String>,
    pub failed_launches: u32,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TimelineEntry {
    pub time: Timestamp,
    /// A phase, or the reason of an event.
    pub what: String,
    /// When the phase ended, or now if it has not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<Timestamp>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl From<&EventRecord> for TimelineEntry {
    fn from(event: &EventRecord) -> Self {
        Self {
            time: event.time,
            what: event.reason.clone(),
            end: None,
            message: event.message.clone(),
        }
    }
}

impl Explanation {
    pub fn because(&mut self, reason: impl ToString, message: &str) {
        let reason = reason.to_string();
        let alert = reason.parse().ok().and_then(alert_for);
        self.runbook = alert.map(|alert| format!("docs/runbooks/{alert}.md"));
        (self.reason, self.message) = (Some(reason), Some(message.to_owned()));
    }

    /// As [`Self::because`], but a routine wait gets no runbook.
    pub fn diagnosed(&mut self, cause: &Diagnosis) {
        self.because(&cause.reason, &cause.message);
        self.runbook.take_if(|_| !cause.is_fault);
    }
}

/// The alert whose runbook deals with this cause.
pub(super) fn alert_for(reason: Reason) -> Option<&'static str> {
    use Reason::*;
    Some(match reason {
        Throttled => "WindlassAzureThrottling",
        CredentialRejected | PermissionDenied => "WindlassCredentialsFailing",
        SubscriptionQuotaReached | RegionalQuotaReached => "WindlassQuotaExhausted",
        _ if reason.is_lack_of_capacity() => "WindlassStockOut",
        NodeNotFound
        | NodeNotReady
        | StartupTaintsExist
        | KnownEphemeralTaintsExist
        | ResourceNotRegistered
        | RegistrationTimeout
        | InitializationTimeout => "WindlassNodesNotJoining",
        NoCompatibleInstanceTypes | LimitsExceeded | NodeClassNotReady => {
            "WindlassPodsUnschedulable"
        }
        PodNotBinding | DaemonDoesNotFit => "WindlassPodsUnschedulable",
        EarlyNodeFailure => "WindlassPoolBackingOff",
        Draining | AwaitingVolumeDetachment => "WindlassDeletionStuck",
        PodRangeFull | SubnetFull | ClusterFull => "WindlassCeilingNear",
        RivalProvisioner | AzureUnavailable | LaunchTimeout | PlanningDeferred => {
            "WindlassProvisioningStuck"
        }
        WriteRefused => "WindlassWritesRefused",
        LaunchesSuspended => "WindlassLaunchesSuspended",
        CreateInstanceFailed => "WindlassProvisioningBudgetBurn",
        _ => return None,
    })
}

/// Text shows the end of a long timeline; JSON has all of it.
const SHOWN: usize = 30;

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}\n",
            paragraph(format_args!("{} {}", self.object, self.summary))
        )?;
        let fields = [
            ("Reason", &self.reason),
            ("Message", &self.message),
            ("Runbook", &self.runbook),
            ("NodeClaim", &self.node_claim),
            ("Node", &self.node),
            ("Trace", &self.trace_id),
            ("Removal trace", &self.removal_trace_id),
        ];
        let fields = fields.map(|(label, value)| Some([format!("{label:<13}"), value.clone()?]));
        if fields.iter().any(Option::is_some) {
            writeln!(
                f,
                "{}",
                wrapped_table([""; 2], fields.into_iter().flatten())
            )?;
        }
        // An ID is there to be copied, so it is not wrapped.
        (self.machine.iter()).try_for_each(|id| writeln!(f, "{:<15}{}", "Machine", line(id)))?;
        if !self.details.is_empty() {
            let details = self.details.iter().map(|it| ["-".into(), excerpt(it, 600)]);
            writeln!(f, "\n{}", wrapped_table([""; 2], details))?;
        }
        let told = |what: &str, message: &str| match (what, excerpt(message, 300)) {
            (what, message) if what.is_empty() || message.is_empty() => format!("{what}{message}"),
            (what, message) => format!("{what}: {message}"),
        };
        if !self.wait.is_empty() {
            let rows = self.wait.iter().map(|part| {
                let what = told(part.reason.map_or("", Reason::as_str), &part.message);
                [moment(part.start), span(part.start, part.end), what]
            });
            writeln!(
                f,
                "\n{}",
                wrapped_table(["FROM (UTC)", "FOR", "THE WAIT"], rows)
            )?;
        }
        if !self.timeline.is_empty() {
            let latest = (self.timeline.iter()).skip(self.timeline.len().saturating_sub(SHOWN));
            let rows = latest.map(|entry| {
                let took = entry.end.map(|end| span(entry.time, end));
                [
                    moment(entry.time),
                    took.unwrap_or_default(),
                    told(&entry.what, &entry.message),
                ]
            });
            writeln!(
                f,
                "\n{}",
                wrapped_table(["TIME (UTC)", "TOOK", "WHAT"], rows)
            )?;
        }
        Ok(())
    }
}
