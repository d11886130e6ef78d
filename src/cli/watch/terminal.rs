//! Takes over the terminal, and gives it back as it was.

use std::fmt::Write as _;
use std::io::{IsTerminal, Read, Result, Write, stdin, stdout};

use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use tokio::sync::mpsc;

use super::layout::{Line, Tone, Window};

/// Switches to the other screen, hides the cursor, and stops long lines from wrapping.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(Debug, PartialEq)]
pub enum Key {
    Quit,
    Lines(isize),
    Pages(isize),
}

pub struct Terminal {
    /// The keyboard's earlier mode, if there is a keyboard.
    saved: Option<Termios>,
    keys: mpsc::UnboundedReceiver<Key>,
    has_colour: bool,
    has_unicode: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Terminal {
    pub fn is_available() -> bool {
        stdout().is_terminal() && variable("TERM").is_none_or(|name| name != "dumb")
    }

    pub fn open() -> Result<Self> {
        let (sender, keys) = mpsc::unbounded_channel();
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
            .into_iter()
            .find_map(variable);
        let terminal = Self {
            saved: termios::tcgetattr(stdin()).ok(),
            keys,
            has_colour: variable("NO_COLOR").is_none(),
            has_unicode: locale.is_some_and(|name| name.to_lowercase().contains("utf")),
        };
        if let Some(mut mode) = terminal.saved.clone() {
            mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            mode.special_codes[SpecialCodeIndex::VMIN] = 1;
            // Ctrl-Z would leave the shell on our screen.
            mode.special_codes[SpecialCodeIndex::VSUSP] = 0;
            termios::tcsetattr(stdin(), OptionalActions::Now, &mode)?;
            // Not the runtime's thread, since the runtime would wait for the read when it ends.
            std::thread::spawn(move || {
                let mut typed = [0; 64];
                while let Ok(count @ 1..) = stdin().read(&mut typed) {
                    keys_in(&typed[..count]).for_each(|key| _ = sender.send(key));
                }
            });
        }
        write!(stdout(), "{ENTER}")?;
        Ok(terminal)
    }

    pub fn window(&self) -> Window {
        let size = termios::tcgetwinsize(stdout()).ok();
        let size = size.filter(|it| it.ws_col > 0 && it.ws_row > 0);
        let (width, height) = size.map_or((80, 24), |it| (it.ws_col.into(), it.ws_row.into()));
        Window {
            width,
            height,
            first: 0,
            has_unicode: self.has_unicode,
        }
    }

    pub async fn key(&mut self) -> Key {
        match self.keys.recv().await {
            Some(key) => key,
            None => std::future::pending().await,
        }
    }

    /// Overwrites the screen in one write, so that it does not flicker.
    pub fn draw(&self, lines: &[Line]) -> Result<()> {
        let mut screen = String::new();
        for (row, (tone, text)) in (1..).zip(lines) {
            let style = match tone {
                Tone::Heading => "1",
                Tone::Changing if self.has_colour => "36",
                Tone::Warning if self.has_colour => "33",
                _ => "0",
            };
            _ = write!(screen, "\x1b[{row};1H\x1b[2K\x1b[{style}m{text}\x1b[0m");
        }
        let mut out = stdout().lock();
        out.write_all(screen.as_bytes())?;
        out.flush()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // Nothing more can be done for a terminal that has gone.
        _ = write!(stdout(), "{LEAVE}").and_then(|()| stdout().flush());
        if let Some(saved) = &self.saved {
            _ = termios::tcsetattr(stdin(), OptionalActions::Flush, saved);
        }
    }
}

fn keys_in(typed: &[u8]) -> impl Iterator<Item = Key> {
    (0..typed.len()).filter_map(|at| match &typed[at..] {
        [b'q' | b'Q', ..] => Some(Key::Quit),
        [b'k', ..] | [0x1b, b'[' | b'O', b'A', ..] => Some(Key::Lines(-1)),
        [b'j', ..] | [0x1b, b'[' | b'O', b'B', ..] => Some(Key::Lines(1)),
        [b'b', ..] | [0x1b, b'[', b'5', b'~', ..] => Some(Key::Pages(-1)),
        [b' ', ..] | [0x1b, b'[', b'6', b'~', ..] => Some(Key::Pages(1)),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_found_among_whatever_else_is_typed() {
        assert_eq!(
            Vec::from_iter(keys_in(b"x\x1b[B\x1bOA\x1b[6~\xff\x1b[Cb\x1bq\x1b[")),
            [
                Key::Lines(1),
                Key::Lines(-1),
                Key::Pages(1),
                Key::Pages(-1),
                Key::Quit
            ]
        );
    }
}
