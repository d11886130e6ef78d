//! What an error from Azure means. This is the one place that reads its codes and messages.

use std::time::Duration;

use crate::api::Reason;
use crate::api::record::Cause;
use crate::arm::{ApiError, Error, clip};
use crate::catalog::{Avoid, AvoidSizes, AvoidZones};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    /// Azure's code, the innermost that says anything.
    pub code: Option<String>,
    /// For people: bounded, on one line, and with the code in it.
    pub message: String,
    pub request_id: Option<String>,
    /// The HTTP status, if this was a reply.
    pub status: Option<u16>,
    pub retry_after: Option<Duration>,
    /// What not to try again, and for how long.
    pub avoid: Option<Avoid>,
}

/// Error codes joined by `|`, words that the message must hold, the reason that they mean, and the
/// offerings to avoid.
struct FailurePattern(&'static str, &'static str, Reason, Option<Avoid>);

const QUOTA: &str = "OperationNotAllowed|QuotaExceeded";
const SKU_NOT_AVAILABLE: &str = "SkuNotAvailable";
/// In minutes.
const HOUR: u64 = 60;
/// Both capacity types are avoided, or only the one that was tried.
const BOTH: bool = true;
const TRIED: bool = false;

/// The first pattern that fits any level of an error decides.
#[rustfmt::skip]
const PATTERNS: &[FailurePattern] = {
    use {AvoidSizes as S, AvoidZones as Z, Reason as R};
    &[
        // Compute's own throttling arrives inside an OperationNotAllowed, and is no lack of
        // capacity.
        FailurePattern("TooManyRequests", "", R::Throttled, None),
        FailurePattern(QUOTA, "lowprioritycores", R::SubscriptionQuotaReached, avoid(S::All, Z::All, TRIED, HOUR)),
        // No other size helps, so all sizes are avoided, but only briefly.
        FailurePattern(QUOTA, "total regional cores quota", R::RegionalQuotaReached, avoid(S::All, Z::All, TRIED, 1)),
        FailurePattern(QUOTA, "current limit: 0,", R::SubscriptionQuotaReached, avoid(S::Family, Z::All, TRIED, HOUR)),
        FailurePattern(QUOTA, "cores quota", R::SubscriptionQuotaReached, avoid(S::ThisAndLarger, Z::All, TRIED, 10)),
        FailurePattern("QuotaExceeded", "", R::SubscriptionQuotaReached, avoid(S::ThisAndLarger, Z::All, TRIED, 10)),
        FailurePattern(SKU_NOT_AVAILABLE, "", R::SkuNotAvailable, avoid(S::ThisAndLarger, Z::SameScope, TRIED, 23 * HOUR)),
        FailurePattern("ZonalAllocationFailed", "", R::ZonalAllocationFailure, avoid(S::ThisAndLarger, Z::This, BOTH, HOUR)),
        FailurePattern("AllocationFailed", "", R::AllocationFailure, avoid(S::ThisAndLarger, Z::SameScope, BOTH, HOUR)),
        FailurePattern("OverconstrainedZonalAllocationRequest", "", R::OverconstrainedZonalAllocationFailure, avoid(S::ThisAndLarger, Z::This, TRIED, HOUR)),
        FailurePattern("OverconstrainedAllocationRequest", "", R::OverconstrainedAllocationFailure, avoid(S::ThisAndLarger, Z::SameScope, TRIED, HOUR)),
        FailurePattern("VMSizeNotSupported", "", R::SkuNotAvailable, avoid(S::This, Z::All, BOTH, 23 * HOUR)),
        FailurePattern("BadRequest", "is not supported for subscription", R::SkuNotAvailable, avoid(S::This, Z::All, BOTH, 23 * HOUR)),
        FailurePattern("AvailabilityZoneNotSupported", "", R::ZoneNotSupported, avoid(S::This, Z::This, BOTH, 4 * HOUR)),
        FailurePattern("InsufficientSubnetSize|SubnetIsFull", "", R::SubnetFull, None),
        FailurePattern("AuthorizationFailed|LinkedAuthorizationFailed", "", R::PermissionDenied, None),
        FailurePattern("InternalOperationError|InternalServerError", "", R::AzureUnavailable, None),
    ]
};

const fn avoid(
    sizes: AvoidSizes,
    zones: AvoidZones,
    both_capacity_types: bool,
    minutes: u64,
) -> Option<Avoid> {
    Some(Avoid {
        sizes,
        zones,
        both_capacity_types,
        duration: Duration::from_mins(minutes),
    })
}

impl Failure {
    /// A failure that windlass found itself.
    pub fn local(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            code: None,
            message: message.into(),
            request_id: None,
            status: None,
            retry_after: None,
            avoid: None,
        }
    }

    /// The error of a failed machine, pool, operation or batch entry.
    pub fn reported(error: &ApiError) -> Self {
        let levels = error.levels();
        let matched = PATTERNS.iter().find_map(|pattern| {
            let fits = |level: &&&ApiError| {
                pattern
                    .0
                    .split('|')
                    .any(|code| code.eq_ignore_ascii_case(&level.code))
                    && level.message.to_lowercase().contains(pattern.1)
            };
            Some((pattern, *levels.iter().rev().find(fits)?))
        });
        let first_detail = error
            .details
            .first()
            .filter(|detail| !matches!(detail.code.as_str(), "" | "Unspecified"));
        let level = matched
            .map(|(_, level)| level)
            .or(first_detail)
            .unwrap_or(error);
        let message = match (level.code.as_str(), level.message.as_str()) {
            ("", "") => "Azure gives no cause".to_owned(),
            (only, "") | ("", only) => clip(only),
            (code, message) => clip(&format!("{code}: {message}")),
        };
        Self {
            code: Some(clip(&level.code)).filter(|code| !code.is_empty()),
            avoid: matched.and_then(|(pattern, _)| pattern.3),
            ..Self::local(
                matched.map_or(Reason::CreateInstanceFailed, |(pattern, _)| pattern.2),
                message,
            )
        }
    }

    /// The failure as it applies to a machine of this priority: Spot capacity comes back sooner.
    pub(super) fn for_priority(mut self, spot: bool) -> Self {
        if let Some(avoid) = self
            .avoid
            .as_mut()
            .filter(|_| spot && self.code.as_deref() == Some(SKU_NOT_AVAILABLE))
        {
            avoid.duration = Duration::from_mins(HOUR);
        }
        self
    }

    /// Whether Azure lacks the capacity or we the quota, so that another offering may do.
    pub fn is_shortage(&self) -> bool {
        self.avoid.is_some()
    }

    /// Whether the same request may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        matches!(
            self.reason,
            Reason::Throttled | Reason::AzureUnavailable | Reason::AwaitingAzure
        )
    }

    pub fn cause(&self) -> Cause {
        Cause {
            code: self.code.clone(),
            ..Cause::new(self.reason, &self.message)
        }
    }

    /// Classifies the error of a write by what Azure did: refused it for what it asks, did nothing
    /// for some other cause, or may have acted.
    pub(super) fn classify<T>(
        error: Error,
        refused: impl FnOnce(Self) -> T,
        retry: fn(Self) -> T,
        unknown: fn(Self) -> T,
    ) -> T {
        let may_have_acted = error.outcome_unknown();
        // These two refusals depend on what is asked for. Repeating such a request would hold up
        // every other create.
        let for_its_content = error.refusal().is_some_and(|refusal| {
            matches!(
                refusal.error.code.as_str(),
                "RequestDisallowedByPolicy" | "LinkedAuthorizationFailed"
            )
        });
        let failure = Self::from(error);
        let not_the_request = matches!(
            failure.reason,
            Reason::CredentialRejected | Reason::PermissionDenied
        ) && !for_its_content;
        match failure {
            failure if may_have_acted => unknown(failure),
            failure if failure.is_transient() || not_the_request => retry(failure),
            failure => refused(failure),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let Some(refusal) = error.refusal() else {
            let reason = match error {
                Error::Paused => Reason::Throttled,
                Error::Fenced => Reason::AwaitingAzure,
                Error::Credential(_) => Reason::CredentialRejected,
                Error::Invalid(_) => Reason::CreateInstanceFailed,
                _ => Reason::AzureUnavailable,
            };
            return Self::local(reason, error.to_string());
        };
        let (status, reported) = (refusal.status.as_u16(), Self::reported(&refusal.error));
        // The status outranks the message: a 429 is never a stock-out, whatever it says.
        let reason = match status {
            429 => Reason::Throttled,
            401 => Reason::CredentialRejected,
            _ if reported.reason != Reason::CreateInstanceFailed && status < 500 => reported.reason,
            403 => Reason::PermissionDenied,
            // Another operation is running, or has just won a race.
            409 if refusal.error.code != "PropertyChangeNotAllowed" => Reason::AwaitingAzure,
            // A wrong cluster ID, or a misrouting gateway: not the request's fault.
            404 if !is_not_found(&error) => Reason::AzureUnavailable,
            300..=399 | 408 | 500.. => Reason::AzureUnavailable,
            _ => reported.reason,
        };
        Self {
            reason,
            message: format!("{} (HTTP {status})", reported.message),
            request_id: refusal.request_id.clone(),
            status: Some(status),
            retry_after: refusal.retry_after,
            avoid: reported.avoid.filter(|_| reason == reported.reason),
            code: reported.code,
        }
    }
}

/// Whether this is AKS saying that a pool or machine does not exist. A 404 for the cluster, its
/// group or its subscription, or one from a gateway, proves nothing of the kind.
pub(super) fn is_not_found(error: &Error) -> bool {
    error
        .refusal()
        .filter(|refusal| refusal.status == 404)
        .is_some_and(|refusal| match refusal.error.code.as_str() {
            "ResourceNotFound" => mentions(error, "/agentpools/"),
            "" | "ParentResourceNotFound" | "ResourceGroupNotFound" | "SubscriptionNotFound" => {
                false
            }
            "InvalidResourceType" | "InvalidResourceNamespace" | "NoRegisteredProviderFound" => {
                false
            }
            _ => true,
        })
}

/// Whether a refusal's code or message, at any level, holds these lower-case words.
pub(super) fn mentions(error: &Error, words: &str) -> bool {
    let levels = error
        .refusal()
        .map(|refusal| refusal.error.levels())
        .unwrap_or_default();
    levels
        .iter()
        .flat_map(|level| [&level.code, &level.message])
        .any(|text| text.to_lowercase().contains(words))
}
