//! How reports are printed.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use comfy_table::{ColumnConstraint, ContentArrangement, Table, Width, presets};
use jiff::Timestamp;
use serde::Serialize;

use crate::api::text;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Output {
    /// Text for people, or JSON for scripts
    #[arg(short, long, default_value = "text")]
    output: Format,
}

impl Output {
    pub fn is_json(&self) -> bool {
        matches!(self.output, Format::Json)
    }

    /// Renders the report without terminal control characters. Only a report can tell its own line
    /// breaks from those in a message, so it must pass each message through [`text::line`].
    pub fn render(&self, report: &(impl Serialize + Display)) -> anyhow::Result<String> {
        Ok(match self.output {
            Format::Json => text::json(&serde_json::to_string_pretty(report)?) + "\n",
            Format::Text => itertools::join(report.to_string().split('\n').map(text::line), "\n"),
        })
    }
}

/// Casts doubt on a report, on standard error.
pub fn warn(doubt: String) {
    _ = writeln!(
        std::io::stderr(),
        "{}",
        paragraph(format_args!("warning: {doubt}"))
    );
}

/// Aligned columns under a header, in the manner of `kubectl get`.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(text::line)));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 3));
    });
    table.trim_fmt()
}

/// The columns that text is wrapped to.
const WIDTH: u16 = 100;

/// As [`table`], with the last column wrapped to fit. A header of empty names is left out.
pub fn wrapped_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(WIDTH)
        .add_rows(rows.into_iter().map(|row| row.map(text::line)));
    if header.iter().any(|name| !name.is_empty()) {
        table.set_header(header);
    }
    for (at, column) in table.column_iter_mut().enumerate() {
        match at + 1 < N {
            true => column
                .set_padding((0, 2))
                .set_constraint(ColumnConstraint::ContentWidth),
            false => (column.set_padding((0, 0)))
                .set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(30))),
        };
    }
    table.trim_fmt()
}

/// The text, wrapped to fit.
pub fn paragraph(text: impl Display) -> String {
    wrapped_table([""], [[text.to_string()]])
}

/// The start of a long message.
pub fn excerpt(message: &str, characters: usize) -> String {
    match message.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &message[..end]),
        None => message.to_owned(),
    }
}

/// A time in UTC, without its year.
pub fn moment(time: Timestamp) -> String {
    time.strftime("%m-%d %H:%M:%S").to_string()
}

/// The time between two instants, in its two largest units: `3m 20s`, `2days 4h`.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    let exact = Duration::try_from(to.duration_since(from)).unwrap_or_default();
    if exact.as_secs() < 10 {
        return format!("{:.1}s", exact.as_secs_f64());
    }
    let words = humantime::format_duration(Duration::from_secs(exact.as_secs())).to_string();
    itertools::join(words.split(' ').take(2), " ")
}
