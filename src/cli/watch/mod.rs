//! `windlass status --watch`: a live view of nodes, launches and waiting pods.

mod frame;
mod layout;
mod live;
mod terminal;

use std::io::{ErrorKind, Write, stdout};
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use self::frame::Frame;
use self::layout::Window;
use self::live::Live;
use self::terminal::{Key, Terminal};
use super::output::Output;
use super::view::ClusterArgs;
use crate::api::text;

const REFRESH: Duration = Duration::from_secs(1);

/// Runs until it is told to stop, or nobody reads its output.
pub async fn run(source: &ClusterArgs, output: &Output) -> Result<()> {
    let live = Live::start(source).await?;
    let shown = match Terminal::is_available() && !output.is_json() {
        true => on_terminal(&live).await,
        false => as_stream(&live, output.is_json()).await,
    };
    match shown {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        shown => Ok(shown?),
    }
}

fn look(live: &Live) -> Frame {
    Frame::of(&live.view(), live.is_stale())
}

async fn on_terminal(live: &Live) -> std::io::Result<()> {
    // These would otherwise end the process without restoring the terminal.
    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::quit(),
        SignalKind::hangup(),
    ];
    let mut stops = kinds
        .into_iter()
        .map(signal)
        .collect::<Result<Vec<_>, _>>()?;
    let mut stopped = futures::future::select_all(stops.iter_mut().map(|it| Box::pin(it.recv())));
    let mut resized = signal(SignalKind::window_change())?;
    let (mut terminal, mut ticks) = (Terminal::open()?, tokio::time::interval(REFRESH));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut frame, mut first) = (look(live), 0);
    loop {
        let page = layout::page(
            &frame,
            Window {
                first,
                ..terminal.window()
            },
        );
        terminal.draw(&page.lines)?;
        first = page.first;
        tokio::select! {
            _ = &mut stopped => return Ok(()),
            _ = resized.recv() => {}
            _ = ticks.tick() => frame = look(live),
            key = terminal.key() => match key {
                Key::Quit => return Ok(()),
                Key::Lines(lines) => first = first.saturating_add_signed(lines),
                Key::Pages(pages) => first = first.saturating_add_signed(pages * page.rows as isize),
            },
        }
    }
}

/// Prints the whole view whenever it has changed: as plain text, or as one line of JSON.
async fn as_stream(live: &Live, as_json: bool) -> std::io::Result<()> {
    let mut last = None;
    loop {
        let frame = look(live);
        if last.as_ref() != Some(&frame.state) {
            let printed = match as_json {
                true => text::json(&serde_json::to_string(&frame)?),
                false => layout::plain(&frame),
            };
            writeln!(stdout(), "{printed}")?;
            last = Some(frame.state);
        }
        tokio::time::sleep(REFRESH).await;
    }
}
