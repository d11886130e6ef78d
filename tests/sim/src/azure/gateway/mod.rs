//! What every request passes before a service sees it: faults, the token check, the throttles.

mod access;
mod route;
mod throttle;
mod tokens;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use serde_json::Value;
use uuid::Uuid;

pub use route::Route;
pub use throttle::Buckets;
pub use tokens::Directory;

use super::{
    Fault, FaultKind, Operation, Priority, RequestRecord, ViolationKind,
    aks::{self, BATCH_HEADER},
    json::Lookup,
    wire::{Answer, Reply, Request},
    world::{World, strikes::Subject},
};

/// A request, with what faults and the log need to know of it.
pub struct Call {
    request: Request,
    route: Route,
    /// The machines that it names.
    names: Vec<String>,
    zones: Vec<String>,
    body: Value,
    fingerprint: u64,
    token: Option<usize>,
    fault: Option<FaultKind>,
    /// For the reply, whatever it turns out to be.
    headers: Vec<(&'static str, String)>,
}

impl Call {
    pub fn new(request: Request) -> Self {
        let route = Route::parse(&request);
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let (names, zones) = match route.operation {
            Operation::PutMachine => {
                let batch = aks::batch_entries(&request, &route.name).ok().flatten();
                let entries =
                    batch.unwrap_or_else(|| vec![aks::Entry::from_body(&route.name, &body)]);
                entries
                    .into_iter()
                    .map(|entry| {
                        (
                            entry.name,
                            entry.zones.into_iter().next().unwrap_or("0".into()),
                        )
                    })
                    .unzip()
            }
            Operation::DeleteMachines => (body.texts("/machineNames"), Vec::new()),
            Operation::GetMachine | Operation::GetVm | Operation::PatchVm | Operation::DeleteVm => {
                (vec![route.name.clone()], Vec::new())
            }
            _ => Default::default(),
        };
        let mut hasher = DefaultHasher::new();
        (&request.method, &request.path, &request.body, &names).hash(&mut hasher);
        Self {
            request,
            route,
            names,
            zones,
            body,
            fingerprint: hasher.finish(),
            token: None,
            fault: None,
            headers: Vec::new(),
        }
    }

    fn subject(&self) -> Subject<'_> {
        let properties = &self.body["properties"];
        let spot = properties.is("/priority", "Spot") || properties.is("/scaleSetPriority", "Spot");
        Subject {
            operation: Some(self.route.operation),
            subscription: &self.route.subscription,
            pool: &self.route.pool,
            names: self.names.iter().map(String::as_str).collect(),
            size: properties
                .text("/hardware/vmSize")
                .or(properties.text("/vmSize"))
                .unwrap_or_default(),
            zones: self.zones.iter().map(String::as_str).collect(),
            priority: properties.is_object().then_some(if spot {
                Priority::Spot
            } else {
                Priority::Regular
            }),
        }
    }
}

pub enum Delivery {
    Send(Reply),
    Cut,
    Hang,
}

pub struct Outcome {
    pub delivery: Delivery,
    pub latency: Duration,
    /// Absent for tokens and prices, which are not Resource Manager's.
    pub record: Option<RequestRecord>,
}

impl World {
    fn strike(&mut self, call: &mut Call, kinds: &[FaultKind]) -> Option<Fault> {
        let fault = self.faults.strike(self.now, kinds, &call.subject())?;
        call.fault = Some(fault.kind);
        Some(fault)
    }

    /// How long the request is held up on its way here.
    pub fn transit(&mut self, call: &mut Call) -> Option<Duration> {
        self.strike(call, &[FaultKind::Slow])
            .map(|fault| fault.delay.unwrap_or(Duration::from_secs(5)))
    }

    pub fn handle(&mut self, mut call: Call) -> Outcome {
        use FaultKind::*;
        let operation = call.route.operation;
        let changes = self.history.changes.len();
        let lost = self.strike(&mut call, &[LoseRequest, PricesUnreachable, Hang]);
        let (mut reply, mut mishap) = match lost {
            Some(fault) => (Reply::empty(0), Some(fault)),
            None => (
                self.serve(&mut call).unwrap_or_else(|refusal| refusal),
                None,
            ),
        };
        let took_effect = operation.is_write()
            && ((200..300).contains(&reply.status) || self.history.changes.len() > changes);
        if mishap.is_none() && (took_effect || reply.status == 200) {
            mishap = self.strike(&mut call, &[LoseReply, HangAfterWrite, ErrorAfterWrite]);
        }
        if let Some(kind) = reply.violation {
            self.violation(
                kind,
                format!(
                    "{} {}: {}",
                    call.request.method,
                    call.request.path,
                    reply.message()
                ),
            );
        }
        if let Some(fault) = mishap
            .as_ref()
            .filter(|fault| fault.kind == ErrorAfterWrite)
        {
            reply = Reply::page(fault.status.unwrap_or(504));
        }
        let record = self.log(&call, &reply, took_effect);
        reply.headers.append(&mut call.headers);
        if record.is_some() {
            for header in [
                "x-ms-request-id",
                "x-ms-correlation-request-id",
                "x-ms-routing-request-id",
            ] {
                reply = reply.header(header, Uuid::new_v4());
            }
        }
        let delivery = match mishap.map(|fault| fault.kind) {
            Some(Hang | HangAfterWrite) => Delivery::Hang,
            Some(LoseRequest | PricesUnreachable | LoseReply) => Delivery::Cut,
            _ => Delivery::Send(reply),
        };
        let latency = if took_effect {
            self.timings.write_latency
        } else {
            self.timings.read_latency
        };
        Outcome {
            delivery,
            latency,
            record,
        }
    }

    fn log(&mut self, call: &Call, reply: &Reply, took_effect: bool) -> Option<RequestRecord> {
        let operation = call.route.operation;
        match operation {
            Operation::Token => self.history.token_requests += 1,
            Operation::Prices => self.history.price_requests += 1,
            Operation::OpenIdConfiguration => {}
            _ => {
                self.history.requests.push(RequestRecord {
                    time: self.time().as_duration().as_secs_f64(),
                    at: self.now,
                    method: call.request.method.to_string(),
                    path: call.request.path.clone(),
                    status: reply.status,
                    operation,
                    machines: if operation.is_write() {
                        call.names.clone()
                    } else {
                        Vec::new()
                    },
                    took_effect,
                    code: reply.code().map(str::to_owned),
                    fault: call.fault,
                    retry_after: reply.retry_after(),
                    token: call.token,
                });
                return self.history.requests.last().cloned();
            }
        }
        None
    }

    fn serve(&mut self, call: &mut Call) -> Answer {
        use FaultKind::*;
        if let Some(fault) = self.strike(call, &[GatewayError]) {
            return Err(Reply::page(fault.status.unwrap_or(502)));
        }
        if call
            .request
            .headers
            .get(BATCH_HEADER)
            .is_some_and(|header| header.len() > self.switches.max_header_bytes)
        {
            return Err(Reply::page(self.switches.header_too_large_status));
        }
        if !matches!(
            call.route.operation,
            Operation::Token | Operation::OpenIdConfiguration | Operation::Prices
        ) {
            self.admit(call)?;
        }
        if call.route.operation == Operation::Prices {
            self.throttle_prices(call)?;
        }
        let kinds = [ServerError, Conflict, BadCredential, Throttle];
        // Only the token endpoints have yet to meet their throttle.
        match self.strike(
            call,
            if call.route.operation == Operation::Token {
                &kinds
            } else {
                &kinds[..3]
            },
        ) {
            None => self.dispatch(&call.route, &call.request),
            Some(fault) => Err(match fault.kind {
                BadCredential => tokens::refusal(
                    401,
                    "invalid_client",
                    "AADSTS7000215: Invalid client credential.",
                ),
                Throttle => Reply::page(429).header("retry-after", wait_seconds(&fault)),
                Conflict => aks::in_progress("operation"),
                _ if call.route.aks => Reply::aks_error(
                    fault.status.unwrap_or(500),
                    "InternalOperationError",
                    "Internal server error",
                ),
                _ => Reply::arm_error(
                    fault.status.unwrap_or(500),
                    "InternalServerError",
                    "Encountered an internal server error.",
                ),
            }),
        }
    }

    /// Resource Manager's own checks, and the throttles.
    fn admit(&mut self, call: &mut Call) -> Result<(), Reply> {
        self.directory.check(&call.request, self.now)?;
        let delayed = call.fault == Some(FaultKind::Slow);
        if self.strike(call, &[FaultKind::ExpiredToken]).is_some() {
            self.directory.expire(&call.request);
        }
        call.token = Some(self.directory.check(&call.request, self.now)?);
        call.route.check_version(&call.request)?;
        let subscription = &call.route.subscription;
        let known = self.clusters.iter().any(|cluster| {
            cluster
                .config
                .subscription
                .eq_ignore_ascii_case(subscription)
        });
        if !known && call.route.operation != Operation::QueryGraph {
            return Err(Reply::arm_error(
                404,
                "SubscriptionNotFound",
                format!("The subscription '{subscription}' could not be found."),
            ));
        }
        let draws = self.draws(call);
        if !delayed {
            self.check_holds(&draws, call);
        }
        for (index, draw) in draws.iter().enumerate() {
            let kinds = [
                (index == 0, FaultKind::ArmThrottle),
                (index + 1 == draws.len(), FaultKind::Throttle),
            ];
            let kinds: Vec<_> = kinds
                .into_iter()
                .filter_map(|(applies, kind)| applies.then_some(kind))
                .collect();
            if let Some(fault) = self.strike(call, &kinds) {
                return Err(self.throttled(draw, call, wait_seconds(&fault)));
            }
            self.take(draw, call)?;
            if index == 0 && self.strike(call, &[FaultKind::Denied]).is_some() {
                let message = format!(
                    "The client '{}' does not have authorization to perform action '{}' over scope '{}' or the scope is invalid.",
                    self.directory.client, call.route.operation, call.request.path
                );
                return Err(Reply::arm_error(403, "AuthorizationFailed", message));
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, route: &Route, request: &Request) -> Answer {
        use Operation::*;
        if !route.location.is_empty() && !route.location.eq_ignore_ascii_case(&self.home().region) {
            return Err(Reply::arm_error(
                400,
                "NoRegisteredProviderFound",
                format!(
                    "No provider is registered for location '{}'.",
                    route.location
                ),
            ));
        }
        match route.operation {
            Token => self.grant_token(route, request),
            OpenIdConfiguration => self.openid_configuration(route),
            Prices => self.list_prices(request),
            GetCluster => self.get_cluster(route),
            ListPools => self.list_pools(route, request),
            GetPool => self.get_pool(route),
            PutPool | PatchPool => self.write_pool(route, request),
            DeletePool => self.delete_pool(route, request),
            AbortPool => self.abort_pool(route),
            ListMachines => self.list_machines(route, request),
            GetMachine => self.get_machine(route, request),
            PutMachine => self.put_machine(route, request),
            DeleteMachines => self.delete_machines(route, request),
            GetOperation | GetOperationResult | GetVmOperation => {
                self.get_operation(route, request)
            }
            ListNodeImages => self.paged(
                request,
                self.catalog.images.listed().map(|image| image.to_wire()),
            ),
            ListAksSkus => self.list_aks_skus(request),
            ListSkus => self.list_skus(request),
            ListUsages => self.list_usages(route, request),
            ListGalleryVersions => self.list_gallery_versions(route, request),
            GetVnet | GetSubnet => self.get_network(route, request),
            GetDiskEncryptionSet => self.get_disk_encryption_set(route, request),
            GetReservationGroup | ListReservations | ListReservationPermissions => {
                self.read_reservation_group(route, request)
            }
            ListVms => self.list_vms(route, request),
            GetVm => self.get_vm(route, request),
            PatchVm => self.patch_vm(route, request),
            DeleteVm => self.delete_vm(route),
            ListExtensions | PatchExtension => self.extensions(route, request),
            ListNics | GetNic | PatchNic | DeleteNic => self.nic_request(route, request),
            ListPermissions => self.list_permissions(route),
            GetFeature => self.get_feature(route),
            QueryGraph => self.query_graph(request),
            Unknown => Err(Reply::page(404).blame(ViolationKind::UnknownRequest)),
        }
    }
}

fn wait_seconds(fault: &Fault) -> u64 {
    fault.delay.map_or(2, |delay| delay.as_secs().max(1))
}
