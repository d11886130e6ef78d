//! A class's kernel settings.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::api::schema::{SIZE, rule};
use crate::api::unknown::UnknownFields;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LinuxOsConfig {
    /// The size of a swap file to create.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("pattern" = SIZE))]
    pub swap_file_size: Option<String>,
    /// When the kernel uses transparent huge pages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transparent_huge_page_enabled: Option<HugePages>,
    /// When the kernel compacts memory to make huge pages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transparent_huge_page_defrag: Option<HugePageDefrag>,
    /// Kernel parameters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sysctls: Option<Sysctls>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HugePages {
    Always,
    Madvise,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HugePageDefrag {
    Always,
    Defer,
    #[serde(rename = "defer+madvise")]
    DeferMadvise,
    Madvise,
    Never,
}

/// Kernel parameters by field name. Windlass only passes them on, so one table stands in for a
/// field each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sysctls(pub BTreeMap<String, Value>);

const PORT_RANGE: &str = "netIPv4IPLocalPortRange";
const TW_REUSE: &str = "netIPv4TCPTwReuse";

/// The integer parameters: field, kernel name, and the range that AKS allows.
#[rustfmt::skip]
const INTEGERS: [(&str, &str, i32, i32); 26] = [
    ("fsAioMaxNr", "fs.aio-max-nr", 65_536, 6_553_500),
    ("fsFileMax", "fs.file-max", 8_192, 12_000_500),
    ("fsInotifyMaxUserWatches", "fs.inotify.max_user_watches", 781_250, 2_097_152),
    ("fsNrOpen", "fs.nr_open", 8_192, 20_000_500),
    ("kernelThreadsMax", "kernel.threads-max", 20, 513_785),
    ("netCoreNetdevMaxBacklog", "net.core.netdev_max_backlog", 1_000, 3_240_000),
    ("netCoreOptmemMax", "net.core.optmem_max", 20_480, 4_194_304),
    ("netCoreRmemDefault", "net.core.rmem_default", 212_992, 134_217_728),
    ("netCoreRmemMax", "net.core.rmem_max", 212_992, 134_217_728),
    ("netCoreSomaxconn", "net.core.somaxconn", 4_096, 3_240_000),
    ("netCoreWmemDefault", "net.core.wmem_default", 212_992, 134_217_728),
    ("netCoreWmemMax", "net.core.wmem_max", 212_992, 134_217_728),
    ("netIPv4NeighDefaultGcThresh1", "net.ipv4.neigh.default.gc_thresh1", 128, 80_000),
    ("netIPv4NeighDefaultGcThresh2", "net.ipv4.neigh.default.gc_thresh2", 512, 90_000),
    ("netIPv4NeighDefaultGcThresh3", "net.ipv4.neigh.default.gc_thresh3", 1_024, 100_000),
    ("netIPv4TCPFinTimeout", "net.ipv4.tcp_fin_timeout", 5, 120),
    ("netIPv4TCPKeepaliveIntvl", "net.ipv4.tcp_keepalive_intvl", 10, 90),
    ("netIPv4TCPKeepaliveProbes", "net.ipv4.tcp_keepalive_probes", 1, 15),
    ("netIPv4TCPKeepaliveTime", "net.ipv4.tcp_keepalive_time", 30, 432_000),
    ("netIPv4TCPMaxSynBacklog", "net.ipv4.tcp_max_syn_backlog", 128, 3_240_000),
    ("netIPv4TCPMaxTwBuckets", "net.ipv4.tcp_max_tw_buckets", 8_000, 1_440_000),
    ("netNetfilterNfConntrackBuckets", "net.netfilter.nf_conntrack_buckets", 65_536, 524_288),
    ("netNetfilterNfConntrackMax", "net.netfilter.nf_conntrack_max", 131_072, 2_097_152),
    ("vmMaxMapCount", "vm.max_map_count", 65_530, 262_144),
    ("vmSwappiness", "vm.swappiness", 0, 100),
    ("vmVfsCachePressure", "vm.vfs_cache_pressure", 0, 100),
];

/// Pairs whose first may not exceed their second.
pub const ORDERED: [(&str, &str); 4] = [
    ("netCoreRmemDefault", "netCoreRmemMax"),
    ("netCoreWmemDefault", "netCoreWmemMax"),
    (
        "netIPv4NeighDefaultGcThresh1",
        "netIPv4NeighDefaultGcThresh2",
    ),
    (
        "netIPv4NeighDefaultGcThresh2",
        "netIPv4NeighDefaultGcThresh3",
    ),
];

impl Sysctls {
    /// Whether `field` is one of the parameters in windlass's own schema.
    pub fn knows(field: &str) -> bool {
        [PORT_RANGE, TW_REUSE].contains(&field) || INTEGERS.iter().any(|(name, ..)| *name == field)
    }
}

impl JsonSchema for Sysctls {
    fn schema_name() -> Cow<'static, str> {
        "Sysctls".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let mut properties: Map<String, Value> = INTEGERS
            .iter()
            .map(|(field, kernel, min, max)| {
                let schema = json!({
                    "type": "integer", "format": "int32", "minimum": min, "maximum": max,
                    "description": format!("Sets `{kernel}`."),
                });
                ((*field).to_owned(), schema)
            })
            .collect();
        properties.insert(
            TW_REUSE.into(),
            json!({ "type": "boolean", "description": "Sets `net.ipv4.tcp_tw_reuse`." }),
        );
        properties.insert(
            PORT_RANGE.into(),
            json!({
                "type": "string", "pattern": "^[0-9]+ [0-9]+$",
                "description": "Sets `net.ipv4.ip_local_port_range`: the first and the last port.",
            }),
        );

        let mut rules = Vec::from(ORDERED.map(|(low, high)| {
            rule(
                &format!("!has(self.{low}) || !has(self.{high}) || self.{low} <= self.{high}"),
                &format!("{low} cannot exceed {high}"),
            )
        }));
        let [first, last] = [0, 1].map(|at| format!("int(self.{PORT_RANGE}.split(' ')[{at}])"));
        let ports = [
            (
                format!("{first} >= 1024 && {first} <= 60999"),
                "must start between 1024 and 60999",
            ),
            (
                format!("{last} >= 32768 && {last} <= 65535"),
                "must end between 32768 and 65535",
            ),
            (format!("{first} <= {last}"), "cannot end before it starts"),
        ];
        rules.extend(ports.map(|(test, message)| {
            rule(
                &format!("!has(self.{PORT_RANGE}) || ({test})"),
                &format!("{PORT_RANGE} {message}"),
            )
        }));
        json_schema!({ "type": "object", "properties": properties, "x-kubernetes-validations": rules })
    }
}
