//! Which of the faults in force strikes a given request or VM.

use std::time::Duration;

use crate::azure::{Fault, FaultKind, Operation, Priority};

#[derive(Clone, Default)]
pub struct Faults(Vec<(Fault, Option<Duration>)>);

/// What a fault's filters are held against. Whatever is unknown matches no filter.
#[derive(Default)]
pub struct Subject<'a> {
    pub operation: Option<Operation>,
    pub subscription: &'a str,
    pub pool: &'a str,
    pub names: Vec<&'a str>,
    pub size: &'a str,
    /// `0` for a regional VM.
    pub zones: Vec<&'a str>,
    pub priority: Option<Priority>,
}

impl Faults {
    pub fn add(&mut self, fault: Fault, now: Duration) {
        let until = fault.lasting.map(|lasting| now + lasting);
        self.0.push((fault, until));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn in_force(&mut self, now: Duration) -> impl Iterator<Item = &mut Fault> {
        self.0.retain(|(fault, until)| {
            fault.count != Some(0) && until.is_none_or(|until| now < until)
        });
        self.0.iter_mut().map(|(fault, _)| fault)
    }

    /// Uses up one strike of the first matching fault among `kinds`.
    pub fn strike(
        &mut self,
        now: Duration,
        kinds: &[FaultKind],
        subject: &Subject,
    ) -> Option<Fault> {
        for fault in self
            .in_force(now)
            .filter(|fault| kinds.contains(&fault.kind) && matches(fault, subject))
        {
            if fault.skip > 0 {
                fault.skip -= 1;
                continue;
            }
            fault.count = fault.count.map(|count| count - 1);
            return Some(fault.clone());
        }
        None
    }
}

fn matches(fault: &Fault, subject: &Subject) -> bool {
    let same = |filter: &Option<String>, values: &[&str]| {
        filter.as_ref().is_none_or(|filter| {
            values
                .iter()
                .any(|value| value.eq_ignore_ascii_case(filter))
        })
    };
    let zone = fault
        .zone
        .as_ref()
        .and_then(|zone| zone.rsplit('-').next())
        .map(str::to_owned);
    same(&fault.size, &[subject.size])
        && same(&fault.pool, &[subject.pool])
        && same(&fault.subscription, &[subject.subscription])
        && same(&fault.name, &subject.names)
        && same(&zone, &subject.zones)
        && fault
            .priority
            .is_none_or(|priority| subject.priority == Some(priority))
        && !(fault.kind == FaultKind::RegionalQuota && subject.priority == Some(Priority::Spot))
        && !(fault.kind == FaultKind::SpotAdvisory && subject.priority != Some(Priority::Spot))
        && subject
            .operation
            .is_none_or(|operation| reaches(fault, operation))
}

fn reaches(fault: &Fault, operation: Operation) -> bool {
    use FaultKind::*;
    if let Some(named) = fault.operation {
        return named == operation;
    }
    match operation {
        Operation::Token => fault.kind == BadCredential,
        Operation::OpenIdConfiguration => false,
        Operation::Prices => fault.kind == PricesUnreachable,
        _ if matches!(fault.kind, BadCredential | PricesUnreachable) => false,
        _ => {
            let about_writes = matches!(
                fault.kind,
                LoseReply | ErrorAfterWrite | HangAfterWrite | Conflict
            );
            fault
                .writes
                .or(about_writes.then_some(true))
                .is_none_or(|writes| writes == operation.is_write())
        }
    }
}
