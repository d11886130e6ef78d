//! Which operation a method and path name. Resource Manager ignores case throughout.

use crate::azure::{
    Operation, ViolationKind,
    aks::NEWEST_PREVIEW,
    wire::{Reply, Request},
};

const NEWEST_STABLE: &str = "2026-09-01";
const FIRST_MACHINE_PUT: &str = "2025-07-02-preview";

/// The parts of a path, in lower case but for `name`. Those it lacks are empty.
#[derive(Debug)]
pub struct Route {
    pub operation: Operation,
    pub subscription: String,
    pub group: String,
    pub location: String,
    /// The cluster, gallery, virtual network, reservation group or VM that the resource is under.
    pub parent: String,
    pub pool: String,
    pub name: String,
    pub aks: bool,
}

impl Route {
    pub fn parse(request: &Request) -> Self {
        use Operation::*;
        let lower = request.path.to_ascii_lowercase();
        let parts: Vec<_> = lower.split('/').filter(|part| !part.is_empty()).collect();
        let last = request
            .path
            .rsplit('/')
            .find(|part| !part.is_empty())
            .unwrap_or_default();
        let (subscription, rest) = match &parts[..] {
            ["subscriptions", subscription, rest @ ..] => (*subscription, rest),
            rest => ("", rest),
        };
        let (group, rest) = match rest {
            ["resourcegroups", group, rest @ ..] => (*group, rest),
            rest => ("", rest),
        };
        let (provider, rest) = match rest {
            ["providers", provider, rest @ ..] => {
                (provider.strip_prefix("microsoft.").unwrap_or("?"), rest)
            }
            rest => ("", rest),
        };
        let (location, rest) = match rest {
            ["locations", location, rest @ ..] => (*location, rest),
            rest => ("", rest),
        };
        let method = request.method.as_str();
        let (operation, parent, pool, name) = match (provider, method, rest) {
            ("", "POST", [tenant, "oauth2", "v2.0", "token"]) => (Token, *tenant, "", ""),
            ("", "GET", [tenant, "v2.0", ".well-known", "openid-configuration"]) => {
                (OpenIdConfiguration, *tenant, "", "")
            }
            ("", "GET", ["metadata", "identity", "oauth2", "token"]) => (Token, "", "", ""),
            ("", "GET", ["api", "retail", "prices"]) => (Prices, "", "", ""),
            ("containerservice", "GET", ["managedclusters", cluster]) => {
                (GetCluster, *cluster, "", "")
            }
            ("containerservice", "GET", ["managedclusters", cluster, "agentpools"]) => {
                (ListPools, *cluster, "", "")
            }
            (
                "containerservice",
                _,
                ["managedclusters", cluster, "agentpools", pool, rest @ ..],
            ) => {
                let (operation, name) = match (method, rest) {
                    ("GET", []) => (GetPool, ""),
                    ("PUT", []) => (PutPool, ""),
                    ("PATCH", []) => (PatchPool, ""),
                    ("DELETE", []) => (DeletePool, ""),
                    ("POST", ["abort"]) => (AbortPool, ""),
                    ("POST", ["deletemachines"]) => (DeleteMachines, ""),
                    ("GET", ["machines"]) => (ListMachines, ""),
                    ("GET", ["machines", _]) => (GetMachine, last),
                    ("PUT", ["machines", _]) => (PutMachine, last),
                    _ => (Unknown, ""),
                };
                (operation, *cluster, *pool, name)
            }
            ("containerservice", "GET", ["operations", _]) => (GetOperation, "", "", last),
            ("containerservice", "GET", ["operationresults", _]) => {
                (GetOperationResult, "", "", last)
            }
            ("containerservice", "GET", ["nodeimageversions"]) => (ListNodeImages, "", "", ""),
            ("containerservice", "GET", ["vmskus"]) => (ListAksSkus, "", "", ""),
            ("compute", "GET", ["skus"]) => (ListSkus, "", "", ""),
            ("compute", "GET", ["usages"]) => (ListUsages, "", "", ""),
            ("compute", "GET", ["communitygalleries", gallery, "images", image, "versions"]) => {
                (ListGalleryVersions, *gallery, "", *image)
            }
            ("compute", "GET", ["diskencryptionsets", _]) => (GetDiskEncryptionSet, "", "", last),
            ("compute", "GET", ["capacityreservationgroups", group, rest @ ..]) => {
                let operation = match rest {
                    [] => GetReservationGroup,
                    ["capacityreservations"] => ListReservations,
                    ["providers", "microsoft.authorization", "permissions"] => {
                        ListReservationPermissions
                    }
                    _ => Unknown,
                };
                (operation, *group, "", "")
            }
            ("compute", "GET", ["virtualmachines"]) => (ListVms, "", "", ""),
            ("compute", "GET", ["virtualmachines", _]) => (GetVm, "", "", last),
            ("compute", "PATCH", ["virtualmachines", _]) => (PatchVm, "", "", last),
            ("compute", "DELETE", ["virtualmachines", _]) => (DeleteVm, "", "", last),
            ("compute", "GET", ["virtualmachines", vm, "extensions"]) => {
                (ListExtensions, *vm, "", "")
            }
            ("compute", "PATCH", ["virtualmachines", vm, "extensions", _]) => {
                (PatchExtension, *vm, "", last)
            }
            ("compute" | "network", "GET", ["operations", _]) => (GetVmOperation, "", "", last),
            ("network", "GET", ["virtualnetworks", _]) => (GetVnet, "", "", last),
            ("network", "GET", ["virtualnetworks", vnet, "subnets", _]) => {
                (GetSubnet, *vnet, "", last)
            }
            ("network", "GET", ["networkinterfaces"]) => (ListNics, "", "", ""),
            ("network", "GET", ["networkinterfaces", _]) => (GetNic, "", "", last),
            ("network", "PATCH", ["networkinterfaces", _]) => (PatchNic, "", "", last),
            ("network", "DELETE", ["networkinterfaces", _]) => (DeleteNic, "", "", last),
            (
                "containerservice",
                "GET",
                [
                    "managedclusters",
                    cluster,
                    "providers",
                    "microsoft.authorization",
                    "permissions",
                ],
            ) => (ListPermissions, *cluster, "", ""),
            ("features", "GET", ["providers", "microsoft.containerservice", "features", _]) => {
                (GetFeature, "", "", last)
            }
            ("resourcegraph", "POST", ["resources"]) => (QueryGraph, "", "", ""),
            _ => (Unknown, "", "", ""),
        };
        Self {
            operation,
            subscription: subscription.into(),
            group: group.into(),
            location: location.into(),
            parent: parent.into(),
            pool: pool.into(),
            name: name.into(),
            aks: provider == "containerservice" && operation != ListPermissions,
        }
    }

    /// Refuses an unknown operation, and an API version that lacks a known one.
    pub fn check_version(&self, request: &Request) -> Result<(), Reply> {
        let refuse = |status, code, message: String| {
            Err(Reply::arm_error(status, code, message).blame(ViolationKind::UnknownRequest))
        };
        let version = request.api_version();
        let date = version.strip_suffix("-preview").unwrap_or(version);
        let preview = date != version;
        if self.operation == Operation::Unknown {
            return refuse(
                404,
                "InvalidResourceType",
                format!("No resource type answers {} at this path.", request.method),
            );
        }
        if version.is_empty() {
            return refuse(
                400,
                "MissingApiVersionParameter",
                "The api-version query parameter is required.".into(),
            );
        }
        let too_new = self.aks
            && version
                > if preview {
                    NEWEST_PREVIEW
                } else {
                    NEWEST_STABLE
                };
        if too_new || date.len() != 10 || date.parse::<jiff::civil::Date>().is_err() {
            return refuse(
                400,
                "InvalidApiVersionParameter",
                format!("The api-version '{version}' is invalid."),
            );
        }
        let served = match self.operation {
            Operation::PutMachine => preview && version >= FIRST_MACHINE_PUT,
            Operation::PatchPool => version == NEWEST_PREVIEW,
            Operation::ListNodeImages | Operation::ListAksSkus => preview,
            _ => true,
        };
        if served {
            Ok(())
        } else {
            refuse(
                400,
                "NoRegisteredProviderFound",
                format!("API version '{version}' has no {}.", self.operation),
            )
        }
    }
}
