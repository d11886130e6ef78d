//! The answer of `windlass history`, as JSON and as text.

use std::fmt;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::happening::Happening;
use crate::api::text::counted;
use crate::cli::output::{excerpt, moment, paragraph, table, wrapped_table};
use crate::cli::view::ClusterView;

#[derive(Serialize)]
pub(super) struct HistoryReport {
    since: Timestamp,
    /// What the journal cannot tell about this period.
    notes: Vec<String>,
    pub entries: Vec<Happening>,
    #[serde(skip)]
    limit: usize,
    /// The rows of the period that the filters leave out.
    #[serde(skip)]
    others: usize,
}

impl HistoryReport {
    pub fn new(
        view: &ClusterView,
        since: Timestamp,
        entries: Vec<Happening>,
        others: usize,
        limit: usize,
    ) -> Self {
        let journal = &view.journal;
        let oldest = [
            ("removed nodes", journal.nodes_since),
            ("waits", journal.waits_since),
        ];
        let overwritten = oldest.into_iter().filter_map(|(what, oldest)| {
            let oldest = oldest.filter(|oldest| *oldest > since)?;
            Some(format!(
                "The journal's {what} before {oldest:.0} have been overwritten."
            ))
        });
        let damaged = Some(journal.damaged).filter(|count| *count > 0);
        let damaged =
            damaged.map(|count| format!("Parts of the journal that cannot be read: {count}."));
        Self {
            since,
            notes: overwritten.chain(damaged).collect(),
            entries,
            limit,
            others,
        }
    }

    /// Replicas that waited for one reason, one after another, share a row.
    fn rows(&self) -> Vec<[String; 3]> {
        let are_alike = |a: &Happening, b: &Happening| {
            a.pod.is_some()
                && (a.what, &a.reason, &a.workloads, &a.pool)
                    == (b.what, &b.reason, &b.workloads, &b.pool)
        };
        let row = |alike: &[Happening]| {
            let seconds = |it: &Happening| it.seconds.unwrap_or_default();
            let it = alike
                .iter()
                .max_by(|a, b| seconds(a).total_cmp(&seconds(b)))?;
            let name = it.pod.as_ref().or(it.node_claim.as_ref());
            let (name, message) = (name.map_or("", String::as_str), excerpt(&it.message, 300));
            let others = match alike.len() - 1 {
                0 => String::new(),
                others => format!(" and {}", counted(others, "other replica")),
            };
            let which = format!("{name}{others} ({}) {message}", it.reason);
            Some([moment(alike.last()?.time), it.what.to_string(), which])
        };
        self.entries.chunk_by(are_alike).filter_map(row).collect()
    }

    fn summary(&self) -> String {
        let groups = (self.entries.iter()).into_group_map_by(|it| (it.what, &it.pool, &it.reason));
        let rows = groups.into_iter().sorted_by_key(|(key, _)| *key);
        let rows = rows.map(|((what, pool, reason), all)| {
            let prices = all.iter().filter_map(|it| it.price_per_hour);
            let price = prices.reduce(|sum, price| sum + price);
            let price = price.filter(|_| what.changes_the_bill());
            [
                what.to_string(),
                pool.clone().unwrap_or("-".into()),
                reason.clone(),
                all.len().to_string(),
                price.map(|price| format!("{price:.2}")).unwrap_or_default(),
                all.last().map(|it| moment(it.time)).unwrap_or_default(),
            ]
        });
        table(
            ["WHAT", "POOL", "REASON", "COUNT", "$/HOUR", "LATEST"],
            rows,
        )
    }
}

impl fmt::Display for HistoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.notes.iter()).try_for_each(|note| writeln!(f, "{}", paragraph(note)))?;
        if self.entries.is_empty() {
            let since = self.since;
            return match self.others {
                0 => writeln!(f, "Nothing has happened since {since:.0}."),
                others => writeln!(
                    f,
                    "No row since {since:.0} matches. Without the filters there are {others}."
                ),
            };
        }
        writeln!(
            f,
            "Since {:.0}, with times in UTC:\n\n{}",
            self.since,
            self.summary()
        )?;
        let rows = self.rows();
        let hidden = rows.len().saturating_sub(self.limit);
        let rows = rows.into_iter().skip(hidden);
        if self.limit > 0 {
            writeln!(
                f,
                "\n{}",
                wrapped_table(["TIME", "WHAT", "WHICH, AND WHY"], rows)
            )?;
        }
        if hidden > 0 {
            writeln!(
                f,
                "\nEarlier rows left out: {hidden}. Use --limit, a filter or -o json."
            )?;
        }
        Ok(())
    }
}
