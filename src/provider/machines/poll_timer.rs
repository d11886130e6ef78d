//! When to poll a delete's operation, learned from how long the last ones took.

use std::time::Duration;

pub const SHORTEST_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(8);
/// Once an operation is this old, it is polled seldom, and those that began after it are polled too.
pub const SLOW: Duration = Duration::from_secs(120);
const SLOW_POLL: Duration = Duration::from_secs(30);
/// Bounds the delay that one slow operation causes to the next.
const LONGEST_FIRST_POLL: Duration = Duration::from_secs(45);
/// An operation that had ended by its first poll may have ended long before.
const SOONER: f64 = 0.96;
/// With nothing to go by, the first poll waits this long for each machine.
const WAIT_PER_MACHINE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct PollTimer {
    usual: Option<Duration>,
}

impl PollTimer {
    /// The age at which to poll first.
    pub fn first(&self, machines: usize) -> Duration {
        let guess = WAIT_PER_MACHINE.mul_f64(machines as f64);
        let wait = self.usual.unwrap_or(guess.min(LONGEST_POLL / 2));
        wait.max(SHORTEST_POLL)
    }

    /// How long to wait after finding an operation unfinished at this age.
    pub fn next(&self, age: Duration) -> Duration {
        if age >= SLOW {
            return SLOW_POLL;
        }
        let late = age.saturating_sub(self.usual.unwrap_or_default());
        late.max(age / 8).clamp(SHORTEST_POLL, LONGEST_POLL)
    }

    /// `was_running` says that an earlier poll found it unfinished.
    pub fn succeeded(&mut self, age: Duration, was_running: bool) {
        let usual = match was_running {
            true => age,
            false => self.usual.map_or(age, |it| it.min(age)).mul_f64(SOONER),
        };
        self.usual = Some(usual.min(LONGEST_FIRST_POLL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many polls an operation of this many seconds takes, and how many seconds late its end is seen.
    fn follow(timer: &mut PollTimer, seconds: u64) -> (usize, u64) {
        let (mut age, mut polls) = (timer.first(1), 1);
        while age.as_secs() < seconds {
            (age, polls) = (age + timer.next(age), polls + 1);
        }
        timer.succeeded(age, polls > 1);
        (polls, age.as_secs() - seconds)
    }

    #[test]
    fn operations_of_one_length_take_few_polls_and_are_seen_soon() {
        let timer = &mut PollTimer::default();
        assert_eq!(follow(timer, 30), (7, 2));
        let (polls, late): (Vec<_>, Vec<_>) = (0..100).map(|_| follow(timer, 30)).unzip();
        assert!(polls.iter().sum::<usize>() <= 135, "{polls:?}");
        assert!(late.iter().all(|it| *it <= 4), "{late:?}");
    }

    #[test]
    fn one_slow_operation_delays_the_next_ones_by_a_bounded_and_falling_time() {
        let timer = &mut PollTimer::default();
        follow(timer, 200);
        let late = Vec::from_iter((0..10).map(|_| follow(timer, 30).1));
        assert_eq!((late[0], late[9]), (15, 1));
    }
}
