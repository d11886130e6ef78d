//! Creating, reading and deleting machines.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use http::Method;
use serde_json::{Value, json};

use super::failure::{is_not_found, mentions};
use super::json::{string_map, text};
use super::{Azure, Failure, Kind, Machine, MachineId, PoolId, ProvisioningState};
use crate::api::{CapacityType, Zone};
use crate::arm::{ApiError, Error, Listed, Operation, Permit, Request, Urgency};
use crate::catalog::machine::MachineTemplate;

/// A list may show `vmState`, or a fresh one, only when asked. The way to ask is unpublished and
/// Microsoft's own client has used both of these, so each is tried until it is refused or has no
/// effect, and then neither.
const EXPANSIONS: [&str; 2] = ["instanceView", "properties.status.vmState"];

/// What differs between the machines of one batch.
#[derive(Clone, Copy, Debug)]
pub struct NewMachine<'a> {
    pub name: &'a str,
    pub zone: Zone,
    pub tags: &'a BTreeMap<String, String>,
}

/// What came of one attempt to create machines.
#[derive(Clone, Debug)]
pub enum Created {
    /// Azure took the call, and perhaps shows the first machine. For a batch this proves only that
    /// the first was created: a header that Azure ignores gets the same answer.
    Accepted(Option<Box<Machine>>),
    /// These entries of a batch failed, and the others were created.
    Partial(Vec<(String, Failure)>),
    /// A machine of that name is there already.
    Exists,
    NoPool,
    /// Nothing was created; a smaller batch may pass.
    HeaderTooLarge,
    /// Nothing was created; single PUTs may pass.
    HeaderRefused,
    /// Nothing was created, and the same request would fail again.
    Refused(Failure),
    /// Nothing was created, for a cause that is not the request's: a 429, a 409, the credential,
    /// a permission, the fence, no connection.
    Retry(Failure),
    /// Any of the machines may exist.
    Unknown(Failure),
}

/// What came of one attempt to delete machines.
#[derive(Clone, Debug)]
pub enum Deleted {
    Accepted(Option<Box<Operation>>),
    /// Azure found no machine to delete. Of several names that may mean that just one is missing.
    NoneFound,
    NoPool,
    Refused(Failure),
    /// As [`Created::Retry`].
    Retry(Failure),
    Unknown(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub enum MachineLookup {
    Found(Box<Machine>),
    NotFound,
    NoPool,
}

impl Azure {
    /// One attempt to create machines: a create-only PUT for one, and the batch header for more.
    pub async fn create_machines(
        &self,
        permit: Permit,
        pool: &PoolId,
        template: &MachineTemplate,
        machines: &[NewMachine<'_>],
    ) -> Created {
        let sent = match self.create_request(pool, template, machines) {
            Ok(request) => self.arm.send(permit, &request).await,
            Err(error) => Err(error),
        };
        match sent {
            Ok(reply) => Created::Accepted(
                reply
                    .json()
                    .ok()
                    .filter(|machine: &Machine| !machine.name.is_empty())
                    .map(Box::new),
            ),
            Err(error) => classify_create_error(
                error,
                machines,
                template.capacity_type() == CapacityType::Spot,
            ),
        }
    }

    fn create_request(
        &self,
        pool: &PoolId,
        template: &MachineTemplate,
        machines: &[NewMachine],
    ) -> Result<Request, Error> {
        let invalid = |why: &dyn std::fmt::Display| Error::Invalid(why.to_string());
        let first = machines
            .first()
            .ok_or_else(|| invalid(&"a batch needs a machine"))?;
        let id = pool.machine(first.name).map_err(|error| invalid(&error))?;

        let Some(mut properties) = template.properties().as_object().cloned() else {
            return Err(invalid(&"the machine's template is not an object"));
        };
        // In a batch, Azure takes tags and zones from the header. The body has the first machine's
        // too, so that if Azure ignores the header and makes that machine alone, it is still tagged
        // and in the right zone. A batch with ultra SSDs needs `zones` in its body in any case.
        properties.insert("tags".into(), json!(first.tags));
        let mut body = json!({"properties": properties});
        if !first.zone.is_regional() {
            body["zones"] = json!(first.zone.arm());
        }
        let request = self
            .aks(Kind::PutMachine, Method::PUT, &id.to_string())
            .json(&body)?;
        let request = request
            .header("AllowSpotVMSystemNode", "true")
            .carrying(machines.len());
        if machines.len() == 1 {
            return Ok(request.header("If-None-Match", "*"));
        }
        let entry = |machine: &NewMachine| json!({"machineName": machine.name, "zones": machine.zone.arm(), "tags": machine.tags});
        let batch = json!({"batchMachines": machines.iter().map(entry).collect::<Vec<_>>()});
        Ok(request.header("BatchPutMachine", ascii_json(&batch)))
    }

    /// One attempt to delete machines. Azure does not drain their nodes.
    pub async fn delete_machines(
        &self,
        permit: Permit,
        pool: &PoolId,
        names: &[impl AsRef<str> + Sync],
    ) -> Deleted {
        let body = json!({"machineNames": names.iter().map(AsRef::as_ref).collect::<Vec<_>>()});
        let attempt = async {
            let request = self
                .aks(
                    Kind::DeleteMachines,
                    Method::POST,
                    &format!("{pool}/deleteMachines"),
                )
                .json(&body)?;
            let reply = self.arm.send(permit, &request).await?;
            Ok::<_, Error>(Operation::started(&request, &reply))
        };
        match attempt.await {
            Ok(operation) => Deleted::Accepted(operation.map(Box::new)),
            Err(error) if is_not_found(&error) => Deleted::NoPool,
            Err(error)
                if error.status() == Some(400)
                    && mentions(&error, "cannot find any valid machines") =>
            {
                Deleted::NoneFound
            }
            Err(error) => {
                Failure::classify(error, Deleted::Refused, Deleted::Retry, Deleted::Unknown)
            }
        }
    }

    pub async fn machine(
        &self,
        id: &MachineId,
        urgency: Urgency,
    ) -> Result<MachineLookup, Failure> {
        match self
            .arm
            .call(
                &self.aks(Kind::GetMachine, Method::GET, &id.to_string()),
                urgency,
            )
            .await
        {
            Ok(reply) => match reply.json::<Machine>()? {
                machine if machine.name.is_empty() => {
                    Err(Error::Unreadable("it is not a machine".into()).into())
                }
                machine => Ok(MachineLookup::Found(Box::new(machine))),
            },
            Err(error) if !is_not_found(&error) => Err(error.into()),
            Err(error) if mentions(&error, "machine not found") => Ok(MachineLookup::NotFound),
            Err(error) if mentions(&error, "agent pool") || mentions(&error, "agentpool ") => {
                Ok(MachineLookup::NoPool)
            }
            Err(_) => Ok(MachineLookup::NotFound),
        }
    }

    /// Every page of a Machines pool, or `None` if there is no such pool. Pages can shift while
    /// they are read, so a machine may be missed; none is listed twice.
    ///
    /// With `sought`, which has names in lower case, it stops at the page that shows the last of them.
    pub async fn machines(
        &self,
        pool: &PoolId,
        urgency: Urgency,
        sought: Option<&BTreeSet<String>>,
    ) -> Result<Option<Listed<Machine>>, Failure> {
        loop {
            let tried = self.expansion.load(Ordering::Relaxed);
            let expand = EXPANSIONS.get(tried).copied();
            let listed = self.list_machines(pool, expand, urgency, sought).await;
            let refused = listed.as_ref().is_err_and(|failure| {
                failure.status == Some(400) && failure.message.to_lowercase().contains("expand")
            });
            let machines = listed.iter().flatten().flat_map(Listed::items);
            let mut booted = machines
                .filter(|machine| machine.state == ProvisioningState::Succeeded)
                .peekable();
            let ignored = booted.peek().is_some() && !booted.any(|machine| machine.vm_state_known);
            if refused || ignored {
                self.expansion.fetch_max(tried + 1, Ordering::Relaxed);
            }
            if !refused || expand.is_none() {
                return listed;
            }
        }
    }

    /// As [`Self::machines`], for a scale set or a VirtualMachines pool.
    pub async fn members(
        &self,
        pool: &PoolId,
        urgency: Urgency,
    ) -> Result<Option<Vec<Machine>>, Failure> {
        let listed = self.list_machines(pool, None, urgency, None).await?;
        Ok(listed.and_then(Listed::whole))
    }

    async fn list_machines(
        &self,
        pool: &PoolId,
        expand: Option<&'static str>,
        urgency: Urgency,
        sought: Option<&BTreeSet<String>>,
    ) -> Result<Option<Listed<Machine>>, Failure> {
        let mut request = self.aks(Kind::ListMachines, Method::GET, &format!("{pool}/machines"));
        if let Some(expand) = expand {
            request = request.query_on_every_page("$expand", expand);
        }
        let mut unseen = sought.cloned();
        let is_enough = |page: &[Machine]| {
            unseen.as_mut().is_some_and(|unseen| {
                for machine in page {
                    unseen.remove(&machine.name.to_ascii_lowercase());
                }
                unseen.is_empty()
            })
        };
        match self.arm.list_until(request, urgency, is_enough).await {
            Ok(listed) => Ok(Some(listed.map(|machines| {
                let named = machines
                    .into_iter()
                    .filter(|machine| !machine.name.is_empty());
                let latest: BTreeMap<_, _> = named
                    .map(|machine| (machine.name.to_ascii_lowercase(), machine))
                    .collect();
                latest.into_values().collect()
            }))),
            Err(error) if is_not_found(&error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Changes a machine's tags in place, and says whether that took a write. The PUT is
    /// conditional, so it can neither undo another's change nor bring a deleted machine back.
    pub async fn retag_machine(
        &self,
        id: &MachineId,
        urgency: Urgency,
        edit: impl FnOnce(&mut BTreeMap<String, String>),
    ) -> Result<bool, Failure> {
        let path = id.to_string();
        let found: Value = self
            .arm
            .call(&self.aks(Kind::GetMachine, Method::GET, &path), urgency)
            .await?
            .json()?;
        let before = string_map(&found, "/properties/tags");
        let mut tags = before.clone();
        edit(&mut tags);
        if tags == before {
            return Ok(false);
        }
        let mut properties = found["properties"].as_object().cloned().unwrap_or_default();
        properties.insert("tags".into(), json!(tags));
        for set_by_azure in [
            "eTag",
            "provisioningState",
            "resourceId",
            "status",
            "nodeImageVersion",
        ] {
            properties.remove(set_by_azure);
        }
        for (group, field) in [
            ("network", "ipAddresses"),
            ("kubernetes", "nodeName"),
            ("kubernetes", "currentOrchestratorVersion"),
        ] {
            properties
                .get_mut(group)
                .and_then(Value::as_object_mut)
                .and_then(|group| group.remove(field));
        }
        let mut body = json!({"properties": properties, "zones": found["zones"]});
        drop_unset(&mut body, 3);
        let etag = text(&found, "/properties/eTag").unwrap_or("*");
        let request = self
            .aks(Kind::PutMachine, Method::PUT, &path)
            .header("If-Match", etag);
        self.arm
            .call(
                &request
                    .header("AllowSpotVMSystemNode", "true")
                    .json(&body)?,
                urgency,
            )
            .await?;
        Ok(true)
    }
}

/// Removes the `null` and `""` with which a reply fills unset fields. A tag's value may be empty.
fn drop_unset(value: &mut Value, depth: u8) {
    let Some(fields) = value.as_object_mut().filter(|_| depth > 0) else {
        return;
    };
    fields.retain(|_, value| !value.is_null() && *value != "");
    for (_, value) in fields.iter_mut().filter(|(name, _)| *name != "tags") {
        drop_unset(value, depth - 1);
    }
}

fn classify_create_error(error: Error, machines: &[NewMachine], spot: bool) -> Created {
    let batch = machines.len() > 1;
    if let Some(refusal) = error
        .refusal()
        .filter(|refusal| refusal.error.code.starts_with("BatchMachine"))
    {
        // After an internal error the list is JSON text inside the message.
        let mut entries = refusal.error.details.clone();
        if entries.is_empty() {
            entries = ApiError::parse(refusal.error.message.as_bytes()).details;
        }
        let failed = entries.iter().map(|entry| {
            let machine = machines
                .iter()
                .find(|machine| machine.name.eq_ignore_ascii_case(&entry.target))?;
            let failure = Failure {
                request_id: refusal.request_id.clone(),
                ..Failure::reported(entry).for_priority(spot)
            };
            Some((machine.name.to_owned(), failure))
        });
        return match failed.collect::<Option<Vec<_>>>() {
            Some(failed) if !failed.is_empty() => Created::Partial(failed),
            _ => Created::Unknown(error.into()),
        };
    }
    let too_large = mentions(&error, "header")
        && ["too long", "too large", "exceeds"]
            .iter()
            .any(|words| mentions(&error, words));
    match error.status() {
        Some(412) => Created::Exists,
        Some(413 | 431) if batch => Created::HeaderTooLarge,
        Some(400) if batch && too_large => Created::HeaderTooLarge,
        Some(400 | 403)
            if batch && (mentions(&error, "batchputmachine") || mentions(&error, "header")) =>
        {
            Created::HeaderRefused
        }
        _ if is_not_found(&error) => Created::NoPool,
        _ => Failure::classify(
            error,
            |failure| Created::Refused(failure.for_priority(spot)),
            Created::Retry,
            Created::Unknown,
        ),
    }
}

/// JSON in the characters that a header may hold; tags can be in any script.
fn ascii_json(value: &Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => text.push(byte.into()),
            _ => text += &format!("\\u{unit:04x}"),
        }
    }
    text
}
