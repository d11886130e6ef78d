//! The answer of `windlass diff`, for people.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;

use super::changes::{Block, Changes, NodeChange, Prevented};
use super::report::DiffReport;
use crate::api::text::counted;
use crate::api::text::line;
use crate::catalog::HOURS_A_MONTH;
use crate::cli::output::table;
use crate::cli::plan::edit::{Action, FieldChange};

const WIDTH: usize = 100;
/// How many of a long list are shown. The JSON has them all.
const MOST_NAMES: usize = 3;
const MOST_FIELDS: usize = 8;
const MOST_GROUPS: usize = 12;

/// Writes one paragraph, wrapped, with its later lines indented further.
fn say(f: &mut Formatter, indent: usize, text: impl Display) -> fmt::Result {
    let mut column = 0;
    for word in line(text).split_whitespace() {
        let length = word.chars().count();
        let gap = match column {
            0 => " ".repeat(indent),
            _ if column + 1 + length <= WIDTH => " ".to_owned(),
            _ => {
                writeln!(f)?;
                column = 0;
                " ".repeat(indent + 2 * usize::from(indent > 0))
            }
        };
        write!(f, "{gap}{word}")?;
        column += gap.len() + length;
    }
    writeln!(f)
}

fn some(names: impl IntoIterator<Item = impl Display>) -> String {
    let mut names = names.into_iter();
    let first = names.by_ref().take(MOST_NAMES).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// As `a, b and c`.
fn listed(parts: impl IntoIterator<Item = Option<String>>) -> String {
    let mut parts = parts.into_iter().flatten().collect_vec();
    let last = parts.pop().unwrap_or_default();
    match parts.is_empty() {
        true => last,
        false => format!("{} and {last}", parts.join(", ")),
    }
}

/// A rounded span of time, as `35m` or `2days 4h`.
fn about(seconds: i64) -> String {
    let step = if seconds < 120 { 1 } else { 60 };
    let rounded = (seconds.max(1).unsigned_abs() + step / 2) / step * step;
    let words = humantime::format_duration(Duration::from_secs(rounded)).to_string();
    words.split(' ').take(2).join(" ")
}

fn field(change: &FieldChange) -> String {
    let show = |value: &Value| match value {
        Value::Null => "(none)".to_owned(),
        Value::String(text) => text.clone(),
        other => other
            .to_string()
            .replace('"', "")
            .replace(',', ", ")
            .replace(':', ": "),
    };
    match (&change.from, &change.to) {
        (Value::Null, Value::Null) => format!("{} changes", change.path),
        (from, to) => format!("{}: {} -> {}", change.path, show(from), show(to)),
    }
}

/// Such as `replaces 3 nodes with 2 and moves 9 pods`. Empty if nothing comes, goes or moves.
fn summary(changes: &Changes) -> String {
    let replacing = |nodes: &[NodeChange]| nodes.iter().filter(|it| it.replacement).count();
    let (old, new) = match (replacing(&changes.removed), replacing(&changes.added)) {
        (0, _) | (_, 0) => (0, 0),
        both => both,
    };
    let does = |verb, count, noun| (count > 0).then(|| format!("{verb} {}", counted(count, noun)));
    let with = if old == new {
        String::new()
    } else {
        format!(" with {new}")
    };
    listed([
        does("replaces", old, "node").map(|it| it + &with),
        does("adds", changes.added.len() - new, "node"),
        does("removes", changes.removed.len() - old, "node"),
        does("moves", changes.moved_pods.len(), "pod"),
    ])
}

fn nodes(f: &mut Formatter, changes: &Changes) -> fmt::Result {
    let sides = [(-1.0, &changes.removed), (1.0, &changes.added)];
    let rows = sides.into_iter().flat_map(|(sign, nodes)| {
        let alike = (nodes.iter())
            .into_group_map_by(|it| [&it.pool, &it.size, &it.capacity_type, &it.reason]);
        let alike = alike.into_iter().sorted_by_key(|(key, _)| *key);
        alike.map(move |([pool, size, capacity, reason], nodes)| {
            let price: f64 = nodes.iter().map(|it| it.price_per_hour).sum();
            [
                format!("{:+}", sign * nodes.len() as f64),
                pool.clone(),
                size.clone(),
                capacity.clone(),
                format!("{:+.4}", sign * price),
                reason.clone(),
            ]
        })
    });
    let rows = rows.collect_vec();
    if rows.is_empty() {
        return Ok(());
    }
    let header = ["NODES", "POOL", "SIZE", "CAPACITY", "USD/HOUR", "WHY"];
    writeln!(f, "\n{}\n", table(header, rows))?;
    let all = changes.removed.iter().chain(&changes.added);
    let by_cause = (all.filter(|it| !it.message.is_empty()))
        .into_group_map_by(|it| (it.node.is_none(), &it.reason, &it.message));
    let by_cause = by_cause.into_iter().sorted_by_key(|(key, _)| *key);
    for ((_, reason, message), nodes) in by_cause.take(MOST_GROUPS) {
        let names = some(nodes.iter().filter_map(|it| it.node.as_ref()));
        let names = if names.is_empty() {
            names
        } else {
            format!("({names})")
        };
        say(f, 2, format_args!("{reason}: {message} {names}"))?;
    }
    Ok(())
}

fn blocks(f: &mut Formatter, all: &[Block]) -> fmt::Result {
    let alike = (all.iter())
        .into_group_map_by(|it| (it.until.is_some(), it.prevents, &it.pool, &it.reason));
    for ((_, prevents, pool, reason), blocks) in alike.into_iter().sorted_by_key(|(key, _)| *key) {
        let nodes = format!("{} of {pool}", counted(blocks.len(), "node"));
        let what = match prevents {
            Prevented::Replacement => format!("{nodes} cannot be replaced"),
            Prevented::Removal => format!("{nodes} cannot be removed"),
            Prevented::Consolidation => format!("{nodes} cannot be consolidated"),
            Prevented::Growth => format!("Pool {pool} cannot reach its replicas"),
        };
        let until = blocks.iter().filter_map(|it| it.until).min();
        let until = until.map(|at| format!(" until {}", at.strftime("%a %d %b %H:%M UTC")));
        let names = some(blocks.iter().filter_map(|it| it.node.as_ref()));
        let colon = if names.is_empty() { "" } else { ":" };
        say(
            f,
            2,
            format_args!("{what}{}{colon} {names}", until.unwrap_or_default()),
        )?;
        for message in blocks
            .iter()
            .map(|it| &it.message)
            .unique()
            .take(MOST_NAMES)
        {
            say(f, 4, format_args!("{reason}: {message}"))?;
        }
    }
    Ok(())
}

/// What blocks, and the pods that come to harm.
fn troubles(f: &mut Formatter, changes: &Changes) -> fmt::Result {
    blocks(f, &changes.blocked)?;
    let pending = (changes.pending_pods.iter()).into_group_map_by(|it| (&it.reason, &it.message));
    let pending = pending.into_iter().sorted_by_key(|(key, _)| *key);
    for ((reason, message), pods) in pending.take(MOST_GROUPS) {
        let (count, names) = (
            counted(pods.len(), "pod"),
            some(pods.iter().map(|it| &it.pod)),
        );
        say(f, 2, format_args!("{count} will get no node: {names}"))?;
        say(f, 4, format_args!("{reason}: {message}"))?;
    }
    for (pods, fate) in [
        (
            &changes.lost_pods,
            "will be evicted, with no controller to start another",
        ),
        (
            &changes.forced_pods,
            "will be deleted at terminationGracePeriod, although protected",
        ),
    ] {
        if !pods.is_empty() {
            say(
                f,
                2,
                format_args!("{} {fate}: {}", counted(pods.len(), "pod"), some(pods)),
            )?;
        }
    }
    Ok(())
}

fn has_troubles(it: &Changes) -> bool {
    it.blocked.len() + it.pending_pods.len() + it.lost_pods.len() + it.forced_pods.len() > 0
}

impl DiffReport {
    fn edits(&self, f: &mut Formatter) -> fmt::Result {
        let (same, edited): (Vec<_>, Vec<_>) =
            (self.objects.iter()).partition(|it| it.action == Action::Unchanged);
        for edit in edited {
            say(
                f,
                0,
                format_args!("{} {}: {}", edit.kind, edit.name, edit.action),
            )?;
            (edit.fields.iter().take(MOST_FIELDS)).try_for_each(|it| say(f, 2, field(it)))?;
            if let Some(more) = edit.fields.get(MOST_FIELDS..).filter(|it| !it.is_empty()) {
                say(
                    f,
                    2,
                    format_args!("and {}", counted(more.len(), "more field")),
                )?;
            }
        }
        if !same.is_empty() {
            let names = some(same.iter().map(|it| format!("{} {}", it.kind, it.name)));
            say(f, 0, format_args!("{names}: unchanged"))?;
        }
        (self.objects.first()).map_or(Ok(()), |_| writeln!(f))
    }

    fn effect(&self, f: &mut Formatter) -> fmt::Result {
        let (does, timing) = (summary(&self.caused), &self.timing);
        if !self.has_effect {
            return say(
                f,
                0,
                "No effect: the edit changes no node, moves no pod and leaves the bill as it is.",
            );
        } else if does.is_empty() {
            say(f, 0, "The edit makes no node come or go.")?;
        } else {
            say(
                f,
                0,
                format_args!("The edit {does}, in about {}.", about(timing.seconds)),
            )?;
        }
        for it in &self.workloads {
            let does = |verb, pods| (pods > 0).then(|| format!("{verb} {}", counted(pods, "pod")));
            let parts = listed([
                does("replaces", it.replaced_pods),
                does("adds", it.added_pods),
                does("removes", it.removed_pods),
                does("stalls with", it.stalled_pods).map(|it| it + " of the old version left"),
            ]);
            say(f, 2, format_args!("{} {parts}.", it.workload))?;
        }
        for it in &timing.budgets {
            let (pool, nodes) = (&it.pool, counted(it.nodes_at_once, "node"));
            say(
                f,
                2,
                format_args!("In {pool}, {} lets {nodes} go at a time.", it.budget),
            )?;
        }
        if timing.seconds > 0 {
            let (boot, most) = (
                about(timing.boot_seconds as i64),
                counted(self.most_nodes, "node"),
            );
            say(
                f,
                2,
                format_args!(
                    "A node is taken to need {boot} to come and as long to go. At most {most} exist at once."
                ),
            )?;
        }
        nodes(f, &self.caused)?;
        if has_troubles(&self.caused) {
            writeln!(f, "\nObstacles and risks:")?;
            troubles(f, &self.caused)?;
        }
        Ok(())
    }

    fn background(&self, f: &mut Formatter) -> fmt::Result {
        let (averted, timing) = (&self.averted, &self.timing);
        let does = summary(averted);
        if !does.is_empty() {
            writeln!(f)?;
            say(
                f,
                0,
                format_args!("Only without the edit, windlass {does}."),
            )?;
            nodes(f, averted)?;
        }
        if has_troubles(averted) {
            writeln!(f, "\nOnly without the edit:")?;
            troubles(f, averted)?;
        }
        let does = summary(&self.anyway);
        if !does.is_empty() {
            let (with, without) = (
                about(timing.anyway_seconds),
                about(timing.anyway_seconds_without),
            );
            let time = match with == without {
                true => format!(", in about {with}"),
                false => {
                    format!(". That takes about {with} with the edit, and {without} without it")
                }
            };
            writeln!(f)?;
            say(
                f,
                0,
                format_args!("With or without the edit, windlass {does}{time}."),
            )?;
            nodes(f, &self.anyway)?;
        }
        if has_troubles(&self.anyway) {
            writeln!(f, "\nWith or without the edit:")?;
            troubles(f, &self.anyway)?;
        }
        Ok(())
    }

    fn bills(&self, f: &mut Formatter) -> fmt::Result {
        let (bill, difference) = (&self.bill, self.bill.difference());
        let changes_anyway = !(summary(&self.anyway) + &summary(&self.averted)).is_empty();
        let fleets = [
            Some(("now", &bill.now)),
            changes_anyway.then_some(("without the edit", &bill.without)),
            self.has_effect.then_some(("with the edit", &bill.with)),
        ];
        let rows = fleets.into_iter().flatten().map(|(when, fleet)| {
            let hourly = fleet.price.price_per_hour;
            let monthly = format!("{:.0}", hourly * HOURS_A_MONTH);
            [
                when.to_owned(),
                fleet.nodes.to_string(),
                format!("{hourly:.4}"),
                monthly,
            ]
        });
        writeln!(
            f,
            "\n{}",
            table(["BILL", "NODES", "USD/HOUR", "USD/MONTH"], rows)
        )?;
        if difference != 0.0 {
            let (verb, hourly) = (
                if difference > 0.0 { "adds" } else { "saves" },
                difference.abs(),
            );
            let monthly = hourly * HOURS_A_MONTH;
            writeln!(
                f,
                "The edit {verb} ${hourly:.4} an hour, ${monthly:.0} a month."
            )?;
        }
        Ok(())
    }
}

impl Display for DiffReport {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.edits(f)?;
        self.effect(f)?;
        self.background(f)?;
        self.bills(f)?;
        if !self.notes.is_empty() {
            writeln!(f, "\nNotes:")?;
        }
        self.notes.iter().try_for_each(|note| say(f, 2, note))
    }
}
