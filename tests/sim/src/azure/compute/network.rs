//! Virtual networks and subnets, and the network interfaces of plain VMs.

use serde_json::{Value, json};

use super::patched_tags;
use crate::azure::{
    ClusterConfig, Operation,
    gateway::Route,
    json::{Map, set_or_remove},
    wire::{Answer, Reply, Request},
    world::{HOME, World},
};

/// What a plain VM has beside it.
pub struct Nic {
    pub tags: Map,
    pub extension_tags: Map,
}

impl World {
    /// A subnet, or a virtual network with its subnets.
    pub fn get_network(&self, route: &Route, request: &Request) -> Answer {
        let known = self.clusters.iter().flat_map(|cluster| {
            let config = &cluster.config;
            let ids = config.subnets.iter().cloned().chain([config.subnet()]);
            ids.map(move |id| (id, config))
        });
        let within = format!("{}/", request.path.to_ascii_lowercase());
        let mut subnets: Vec<_> = known
            .filter(|(id, _)| format!("{}/", id.to_ascii_lowercase()).starts_with(&within))
            .map(|(id, config)| self.subnet_json(&id, config))
            .collect();
        match route.operation {
            _ if subnets.is_empty() => Err(Reply::arm_error(
                404,
                "NotFound",
                format!("Resource {} not found.", request.path),
            )),
            Operation::GetSubnet => Ok(Reply::ok(subnets.swap_remove(0))),
            _ => Ok(Reply::ok(json!({
                "id": request.path, "name": route.name, "type": "Microsoft.Network/virtualNetworks", "location": self.home().region,
                "properties": {"provisioningState": "Succeeded", "resourceGuid": "77777777-6666-5555-4444-333333333333", "addressSpace": {"addressPrefixes": ["10.224.0.0/12"]}, "subnets": subnets},
            }))),
        }
    }

    /// It lists one IP configuration for each address in use, or no list if there is none.
    fn subnet_json(&self, id: &str, config: &ClusterConfig) -> Value {
        let entry = |group: &str, nic: &str, number: u64| {
            let id = format!(
                "/subscriptions/{}/resourceGroups/{group}/providers/Microsoft.Network/networkInterfaces/{nic}/ipConfigurations/ipconfig{number}",
                config.subscription
            );
            json!({"id": id})
        };
        let mut in_use: Vec<_> = (1..=config.addresses_taken(id))
            .map(|number| entry(&config.resource_group, "neighbour", number.into()))
            .collect();
        for vm in self.vms.values() {
            let lease = vm
                .lease
                .iter()
                .find(|it| it.subnet.eq_ignore_ascii_case(id));
            // Network spells the resource group in capitals here.
            let group = self.clusters[vm.order.cluster].config.node_resource_group();
            let numbers = 1..=lease.map_or(0, |lease| lease.addresses);
            in_use.extend(numbers.map(|n| entry(&group.to_uppercase(), &vm.node_name, n)));
        }
        let mut properties =
            json!({"provisioningState": "Succeeded", "addressPrefix": config.subnet_cidr(id)});
        set_or_remove(&mut properties, "ipConfigurations", in_use.into());
        json!({
            "name": id.rsplit('/').next(), "id": id, "type": "Microsoft.Network/virtualNetworks/subnets",
            "properties": properties,
        })
    }

    pub(super) fn nic_json(&self, name: &str, nic: &Nic) -> Value {
        let home = self.home();
        let id = format!(
            "/subscriptions/{}/resourceGroups/{}/providers/Microsoft.Network/networkInterfaces/{name}",
            home.subscription,
            home.node_resource_group()
        );
        let mut properties = json!({"provisioningState": "Succeeded"});
        if let Some(vm) = self.compute_vms().find(|vm| vm.node_name == name) {
            properties["virtualMachine"] = json!({"id": vm.resource_id});
        }
        json!({"id": id, "name": name, "type": "Microsoft.Network/networkInterfaces", "location": home.region, "tags": nic.tags, "properties": properties})
    }

    pub fn nic_request(&mut self, route: &Route, request: &Request) -> Answer {
        let here = self.in_node_group(HOME, route);
        if route.operation == Operation::ListNics {
            return self.paged(
                request,
                self.nics
                    .iter()
                    .filter(|_| here)
                    .map(|(name, nic)| self.nic_json(name, nic)),
            );
        }
        let name = route.name.to_ascii_lowercase();
        match (self.nics.get_mut(&name).filter(|_| here), route.operation) {
            (None, Operation::DeleteNic) => return Ok(Reply::empty(204)),
            (None, _) => {
                return Err(Reply::not_found(
                    "Microsoft.Network/networkInterfaces",
                    &route.name,
                    &route.group,
                ));
            }
            (Some(nic), Operation::PatchNic) => nic.tags = patched_tags(request)?,
            _ => {}
        }
        let shown = self.nic_json(&name, &self.nics[&name]);
        if route.operation != Operation::DeleteNic {
            return Ok(Reply::ok(shown));
        }
        if !shown["properties"]["virtualMachine"].is_null() {
            return Err(Reply::arm_error(
                400,
                "NicInUse",
                format!("Network Interface {name} is used by an existing resource."),
            ));
        }
        self.after(self.timings.delete, move |world| {
            drop(world.nics.remove(&name))
        });
        let operation = self.begin(HOME, "Microsoft.Network", None, self.timings.delete);
        Ok(self.accepted(operation, Reply::empty(202)))
    }
}
