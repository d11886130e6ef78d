//! How the journal lies in ConfigMaps. No await, no clock, no lock.
//!
//! A *segment* is one ConfigMap of gzipped JSON lines, an entry on each. A *ring* is a fixed number
//! of segments, of which the oldest is overwritten when the newest is full. Pods' waits have a ring
//! of their own, so that a flood of them cannot push out the nodes.

use std::io::{BufRead, BufReader, Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::life::NodeLife;
use super::wait::PodWait;
use crate::controllers::disruption::decide::MoveReport;

/// The segment, in no ring, that holds the waits that have not ended.
pub const PENDING: &str = "windlass-journal-pending";
const FORMAT: &str = "1";
const ENTRIES: &str = "entries.jsonl.gz";
/// Each write stores a whole segment, so they are kept well below a ConfigMap's megabyte.
pub const SEGMENT_BYTES: usize = 256 << 10;
/// No segment that windlass writes unpacks to more.
const UNPACKED_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    /// Written when a removal begins, and again when it ends.
    Node(Box<NodeLife>),
    Move(MoveReport),
    Wait(PodWait),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ring {
    Nodes,
    Waits,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    /// Its place among all the segments that its ring has ever had, from 0.
    pub sequence: u64,
    /// One gzip member for each write.
    pub packed: Vec<u8>,
}

impl Entry {
    pub fn ring(&self) -> Ring {
        match self {
            Self::Node(_) | Self::Move(_) => Ring::Nodes,
            Self::Wait(_) => Ring::Waits,
        }
    }

    pub fn line(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}

impl Ring {
    pub fn segments(self) -> u64 {
        match self {
            Self::Nodes => 12,
            Self::Waits => 4,
        }
    }

    /// The ConfigMap that holds the segment with this sequence number.
    pub fn name(self, sequence: u64) -> String {
        let slot = sequence % self.segments();
        match self {
            Self::Nodes => format!("windlass-journal-nodes-{slot}"),
            Self::Waits => format!("windlass-journal-waits-{slot}"),
        }
    }

    pub fn names(self) -> impl Iterator<Item = String> {
        (0..self.segments()).map(move |slot| self.name(slot))
    }
}

pub fn pack(lines: impl IntoIterator<Item = String>) -> std::io::Result<Vec<u8>> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    for line in lines {
        packer.write_all(line.as_bytes())?;
    }
    packer.finish()
}

impl Segment {
    /// `None` if it is of another format, or is no segment.
    pub fn read(map: ConfigMap) -> Option<Self> {
        let data = map
            .data
            .filter(|it| it.get("format").is_some_and(|it| it == FORMAT))?;
        Some(Self {
            sequence: data.get("sequence")?.parse().ok()?,
            packed: map.binary_data?.remove(ENTRIES)?.0,
        })
    }

    pub fn config_map(&self, name: &str) -> ConfigMap {
        let data = [
            ("format".into(), FORMAT.into()),
            ("sequence".into(), self.sequence.to_string()),
        ];
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(name.into()),
                ..ObjectMeta::default()
            },
            data: Some(data.into()),
            binary_data: Some([(ENTRIES.into(), ByteString(self.packed.clone()))].into()),
            immutable: None,
        }
    }

    /// Its entries, with `None` for each part that is damaged.
    pub fn entries(&self) -> impl Iterator<Item = Option<Entry>> {
        let unpacked = MultiGzDecoder::new(self.packed.as_slice()).take(UNPACKED_BYTES);
        let mut lines = (!self.packed.is_empty()).then(|| BufReader::new(unpacked).lines());
        std::iter::from_fn(move || match lines.as_mut()?.next()? {
            Ok(line) => Some(serde_json::from_str(&line).ok()),
            Err(_) => lines.take().map(|_| None),
        })
    }

    /// Adds packed lines to this segment or, if it is full, makes it the next one.
    pub fn append(&mut self, packed: &[u8]) {
        if !self.packed.is_empty() && self.packed.len() + packed.len() > SEGMENT_BYTES {
            self.turn();
        }
        self.packed.extend(packed);
    }

    /// Makes it the next segment, which is empty.
    pub fn turn(&mut self) {
        self.sequence = self.sequence.wrapping_add(1);
        self.packed.clear();
    }
}
