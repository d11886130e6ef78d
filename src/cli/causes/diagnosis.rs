//! A reason as commands show it.

use crate::api::Reason;
use crate::api::record::Cause;

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnosis {
    pub reason: String,
    pub message: String,
    /// False for a wait that every node has, such as its boot, until that is overdue.
    pub is_fault: bool,
}

impl Diagnosis {
    pub fn of(cause: &Cause) -> Self {
        use Reason::*;
        let is_routine = matches!(
            cause.reason,
            AwaitingAzure
                | NodeNotFound
                | NodeNotReady
                | StartupTaintsExist
                | KnownEphemeralTaintsExist
                | ResourceNotRegistered
                | Draining
                | AwaitingVolumeDetachment
        );
        Self {
            reason: cause.reason.to_string(),
            message: cause.message.clone(),
            is_fault: !is_routine,
        }
    }
}
