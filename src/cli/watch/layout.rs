//! Lays a frame out as lines that fit a window.

use itertools::Itertools;
use jiff::Timestamp;
use strum::IntoEnumIterator;

use super::frame::{Frame, NodeRow, Use};
use crate::api::text::line;
use crate::catalog::HOURS_A_MONTH;
use crate::telemetry::state::ClaimPhase;

const GIB: f64 = (1u64 << 30) as f64;
/// The width of the widest usual state, such as `initializing 12m`.
const STATE: usize = 16;

#[derive(Clone, Copy)]
pub struct Window {
    pub width: usize,
    pub height: usize,
    /// How many nodes have been scrolled past.
    pub first: usize,
    pub has_unicode: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Heading,
    Changing,
    Warning,
}

pub type Line = (Tone, String);

pub struct Page {
    /// Exactly as many as the window is high.
    pub lines: Vec<Line>,
    /// The window's `first`, kept within the list.
    pub first: usize,
    /// How many nodes there is room for.
    pub rows: usize,
}

pub fn page(frame: &Frame, window: Window) -> Page {
    // The nodes keep at least half of the window.
    let mut lines = summary(frame, window, (window.height / 2).saturating_sub(6).max(1));
    let nodes = &frame.state.nodes;
    let rows = window.height.saturating_sub(lines.len() + 2);
    let first = window.first.min(nodes.len().saturating_sub(rows));
    let last = nodes.len().min(first + rows);
    lines.extend(table(frame, window, &nodes[first..last]));
    lines.resize(
        window.height.saturating_sub(1),
        (Tone::Plain, String::new()),
    );
    let help = match last - first < nodes.len() {
        true => format!(
            "Nodes {} to {last} of {}. Arrows and space scroll, q quits.",
            (first + 1).min(last),
            nodes.len()
        ),
        false => "q quits.".into(),
    };
    lines.push((Tone::Plain, help));
    let fitted = (lines.into_iter()).map(|(tone, text)| (tone, clip(&line(text), window.width)));
    Page {
        lines: fitted.collect(),
        first,
        rows,
    }
}

/// All of the frame, for a file or a pipe.
pub fn plain(frame: &Frame) -> String {
    let window = Window {
        width: 100,
        height: usize::MAX,
        first: 0,
        has_unicode: false,
    };
    let lines = [
        summary(frame, window, usize::MAX),
        table(frame, window, &frame.state.nodes),
    ];
    lines
        .concat()
        .into_iter()
        .map(|(_, text)| line(text) + "\n")
        .collect()
}

/// Totals, and at most `notes` lines of pauses and waiting pods.
fn summary(frame: &Frame, window: Window, notes: usize) -> Vec<Line> {
    let (state, now) = (&frame.state, frame.time);
    let total = |of: fn(&NodeRow) -> Use| {
        state
            .nodes
            .iter()
            .map(of)
            .fold(Use::default(), |sum, it| Use {
                requested: sum.requested.saturating_add(it.requested),
                allocatable: sum.allocatable.saturating_add(it.allocatable),
            })
    };
    let gauge = |name: &str, it: Use, unit: f64, units: &str| {
        let (asked, has) = (it.requested as f64 / unit, it.allocatable as f64 / unit);
        let bar = bar(it, (window.width / 3).min(40), window);
        (
            Tone::Plain,
            format!("{name:<7}{bar}  {asked:.1} of {has:.1} {units} requested"),
        )
    };
    let down = state.phases.contains_key("down").then_some("down");
    let phases = ClaimPhase::iter().map(<&str>::from).chain(down);
    let mut phases =
        phases.map(|phase| format!("{phase} {}", state.phases.get(phase).unwrap_or(&0)));
    let (price, waiting) = (
        state.price_per_hour,
        state.waiting.iter().map(|it| it.pods).sum::<usize>(),
    );
    let title = format!(
        "{} UTC   Nodes: {}   Waiting pods: {waiting}   ${price:.2}/hour, ${:.0}/month",
        now.strftime("%T"),
        state.nodes.len(),
        price * HOURS_A_MONTH,
    );
    let mut lines = vec![
        (Tone::Heading, title),
        gauge("CPU", total(|it| it.millicores), 1000.0, "vCPUs"),
        gauge("Memory", total(|it| it.memory_bytes), GIB, "GiB"),
        (Tone::Plain, phases.join("  ")),
    ];
    let stale = "STALE: the API server has not answered lately, so this may be out of date";
    let stale = state.stale.then(|| stale.to_owned());
    let pauses = state.pauses.iter().map(|pause| format!("PAUSED: {pause}"));
    let waits = state.waiting.iter().map(|it| {
        let (pods, reason, waited) = (it.pods, &it.reason, age(it.since, now));
        format!(
            "{pods:>4} waiting up to {waited:>3}, {reason}: {}",
            it.message
        )
    });
    let mut warnings = stale.into_iter().chain(pauses).chain(waits).collect_vec();
    if warnings.len() > notes {
        let hidden = warnings.drain(notes - 1..).count();
        warnings.push(format!("and {hidden} more, which `windlass status` shows"));
    }
    lines.extend(warnings.into_iter().map(|text| (Tone::Warning, text)));
    lines.push((Tone::Plain, String::new()));
    lines
}

/// A heading and these nodes. The widths suit all nodes, so that scrolling moves no column.
fn table(frame: &Frame, window: Window, shown: &[NodeRow]) -> Vec<Line> {
    let size_of = |it: &NodeRow| {
        let spot = if it.capacity_type == "spot" {
            " spot"
        } else {
            ""
        };
        format!("{}{spot}", it.size.trim_start_matches("Standard_"))
    };
    let widest =
        |of: &dyn Fn(&NodeRow) -> usize| frame.state.nodes.iter().map(of).max().unwrap_or(0);
    let name = widest(&|it| it.claim.len()).min(window.width / 4).max(9);
    let size = widest(&|it| size_of(it).len()).min(window.width / 6).max(4);
    // Pods, the price, two percentages, and the gaps.
    let fixed = name + size + STATE + 4 + 6 + 2 * 5 + 6 * 2;
    let cells = (window.width.saturating_sub(fixed) / 2).min(20);
    let row = |[claim, kind, cpu, memory, pods, price, state]: [&str; 7]| {
        let (kind, gauge) = (clip(kind, size), cells + 5);
        let text = format!(
            "{claim:<name$}  {kind:<size$}  {cpu:<gauge$}  {memory:<gauge$}  {pods:>4}  {price:>6}  {state}"
        );
        text.trim_end().to_owned()
    };
    let nodes = shown.iter().map(|it| {
        let (tone, state) = match (it.since, &it.note) {
            (Some(since), _) => (
                Tone::Changing,
                format!("{} {}", it.phase, age(since, frame.time)),
            ),
            (None, Some(note)) => (Tone::Warning, note.clone()),
            (None, None) => (Tone::Plain, it.phase.into()),
        };
        // A claim's name ends in what tells it from the others.
        let claim = clip(&it.claim.chars().rev().collect::<String>(), name);
        let claim: String = claim.chars().rev().collect();
        let [cpu, memory] = [it.millicores, it.memory_bytes].map(|it| bar(it, cells, window));
        let (pods, price) = (it.pods.to_string(), format!("{:.3}", it.price_per_hour));
        (
            tone,
            row([&claim, &size_of(it), &cpu, &memory, &pods, &price, &state]),
        )
    });
    let heading = row(["NODECLAIM", "SIZE", "CPU", "MEM", "PODS", "$/HOUR", "STATE"]);
    [(Tone::Heading, heading)]
        .into_iter()
        .chain(nodes)
        .collect()
}

/// `cells` cells and a percentage; blank if there is nothing to use.
fn bar(it: Use, cells: usize, window: Window) -> String {
    if it.allocatable <= 0 {
        return " ".repeat(cells + 5);
    }
    let share = it.requested as f64 / it.allocatable as f64;
    let full = ((share * cells as f64).round() as usize).min(cells);
    let (used, free) = if window.has_unicode {
        ("█", "░")
    } else {
        ("#", ".")
    };
    let percent = (100.0 * share).clamp(0.0, 999.0);
    format!(
        "{}{}{percent:>4.0}%",
        used.repeat(full),
        free.repeat(cells - full)
    )
}

/// In its largest unit, as `kubectl get` has it.
fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..100 => format!("{seconds}s"),
        seconds @ ..6000 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// At most `width` characters, ending in `~` if some were left out.
fn clip(text: &str, width: usize) -> String {
    match text.chars().count() <= width {
        true => text.into(),
        false => (text.chars().take(width.saturating_sub(1)).chain(['~']))
            .take(width)
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_sim::manifests::{deployment, pool};

    use super::*;
    use crate::api::text::is_terminal_control;
    use crate::cli::view::ClusterView;
    use crate::fixtures::World;
    use crate::model::Pause;

    /// Forty nodes run, and two are launched for two waiting pods.
    fn scaling_up() -> Frame {
        let web = |replicas| deployment("web", replicas, "1", json!({}));
        let mut world = World::new([pool("main", json!({})), web(40)]);
        world.settle();
        world.apply([web(42)]);
        world.launch();
        let (now, snapshot) = (world.now, world.snapshot);
        Frame::of(
            &ClusterView {
                now,
                snapshot,
                ..ClusterView::default()
            },
            false,
        )
    }

    fn shown(frame: &Frame, width: usize, height: usize, first: usize) -> Vec<String> {
        let window = Window {
            width,
            height,
            first,
            has_unicode: true,
        };
        page(frame, window)
            .lines
            .into_iter()
            .map(|it| it.1)
            .collect()
    }

    #[test]
    fn launches_come_first_and_scrolling_stops_at_the_last_node() {
        let frame = scaling_up();
        let top = shown(&frame, 80, 24, 0);
        assert!(top[0].contains("Nodes: 42   Waiting pods: 2"), "{top:#?}");
        assert!(top[3].starts_with("launching 2") && top[3].contains("ready 40"));
        assert!(
            top[7].starts_with("main-0041") && top[7].ends_with("launching 0s"),
            "{top:#?}"
        );
        assert!(
            top[9].starts_with("main-0001") && top[9].contains("████░░░░  53%"),
            "{top:#?}"
        );
        assert!(
            top.iter()
                .take(4)
                .chain(&top[5..])
                .all(|line| !line.contains('~')),
            "{top:#?}"
        );
        let end = shown(&frame, 80, 24, usize::MAX);
        assert!(
            end[22].starts_with("main-0040") && end[23].contains("27 to 42 of 42"),
            "{end:#?}"
        );
        assert_eq!(
            plain(&frame)
                .lines()
                .filter(|line| line.starts_with("main-"))
                .count(),
            42
        );
    }

    #[test]
    fn any_window_is_filled_and_never_overrun_whatever_the_text() {
        let mut frame = scaling_up();
        let odd = "é\n\u{1b}[2J".repeat(50);
        let pause = Pause {
            reason: odd.clone(),
            ..Pause::default()
        };
        frame.state.pauses = vec![pause; 30];
        let node = &mut frame.state.nodes[5];
        (node.claim, node.size, node.millicores.requested) = (odd.clone(), odd, i64::MAX);
        for (width, height) in [1, 2, 9, 40, 80, 300]
            .into_iter()
            .cartesian_product([1, 2, 8, 24, 99])
        {
            let lines = shown(&frame, width, height, 3);
            assert_eq!(lines.len(), height);
            assert!(
                lines.iter().all(
                    |line| line.chars().count() <= width && !line.contains(is_terminal_control)
                )
            );
            let nodes = lines
                .iter()
                .filter(|line| line.starts_with("main-"))
                .count();
            assert!((width, height) != (80, 24) || nodes >= 9, "{lines:#?}");
        }
    }
}
