//! How many worlds run at once, and in what order they start.

use std::sync::LazyLock;

use anyhow::Result;
use tokio::sync::{Semaphore, SemaphorePermit};

/// A test mostly waits for timers, so several share a core.
const WORLDS_PER_CORE: usize = 3;
const KIB_PER_WORLD: usize = 1 << 20;

static WORLDS: LazyLock<Semaphore> = LazyLock::new(|| {
    let chosen = std::env::var("WINDLASS_TEST_WORLDS").ok();
    let chosen = chosen.and_then(|count| count.parse().ok());
    let memory = free_kib().map_or(1, |free| free / KIB_PER_WORLD);
    let room = memory.min(cores() * WORLDS_PER_CORE);
    Semaphore::new(chosen.unwrap_or(room).max(1))
});

/// A starting world keeps a core busy. Those that wait here are not yet in line for [`WORLDS`],
/// which is how a long test passes them.
static STARTS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(cores()));

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn free_kib() -> Option<usize> {
    let figures = std::fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = figures.split_once("MemAvailable:")?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The right to run one world.
pub(super) struct Turn {
    start: Option<SemaphorePermit<'static>>,
    _world: SemaphorePermit<'static>,
}

impl Turn {
    pub async fn in_line() -> Result<Self> {
        let start = Some(STARTS.acquire().await?);
        Ok(Self {
            start,
            ..Self::ahead().await?
        })
    }

    pub async fn ahead() -> Result<Self> {
        Ok(Self {
            start: None,
            _world: WORLDS.acquire().await?,
        })
    }

    /// Lets the next world start.
    pub fn started(&mut self) {
        self.start = None;
    }
}
