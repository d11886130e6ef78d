//! Gathers pods that turn pending together, so that they are planned together.

use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

#[derive(Default)]
pub struct Window {
    arrivals: Notify,
    changes: Notify,
}

impl Window {
    /// A pod has come to need a node.
    pub fn arrival(&self) {
        self.arrivals.notify_one();
    }

    /// Something else may have changed the answer.
    pub fn change(&self) {
        self.changes.notify_one();
    }

    /// Returns when it is time to plan: `idle` after the last arrival but at most `longest` after
    /// the first, `settle` after a change, or after `retry`.
    pub async fn close(
        &self,
        idle: Duration,
        longest: Duration,
        settle: Duration,
        retry: Duration,
    ) {
        let otherwise = async {
            if tokio::time::timeout(retry, self.changes.notified())
                .await
                .is_ok()
            {
                sleep(settle).await;
            }
        };
        tokio::select! {
            biased;
            () = self.arrivals.notified() => {}
            () = otherwise => return,
        }
        let limit = Duration::from_secs(3600);
        let end = Instant::now() + longest.min(limit);
        while Instant::now() < end
            && timeout_at(
                end.min(Instant::now() + idle.min(limit)),
                self.arrivals.notified(),
            )
            .await
            .is_ok()
        {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When the window closes, in milliseconds, if pods arrive this many times, 500 ms apart.
    async fn closes_after(arrivals: u32) -> u128 {
        let (window, start) = (Window::default(), Instant::now());
        let arrive = async {
            for _ in 0..arrivals {
                window.arrival();
                sleep(Duration::from_millis(500)).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = arrive => {}
            () = window.close(Duration::from_secs(1), Duration::from_secs(10), Duration::ZERO, Duration::from_secs(60)) => {}
        }
        start.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn it_closes_when_pods_stop_coming_or_at_its_limit() {
        assert_eq!(closes_after(1).await, 1000);
        assert_eq!(closes_after(5).await, 3000);
        assert_eq!(closes_after(100).await, 10_000);
        assert_eq!(closes_after(0).await, 60_000);
    }
}
