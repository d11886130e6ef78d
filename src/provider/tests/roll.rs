//! What it costs in calls to replace every machine of a large pool, a tenth at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::Instant;

use super::budget::{recorded, warm};
use super::rig::{Rig, SIZE, secs};

const MACHINES: usize = 1000;
const BUDGET: usize = 100;
const LONGEST_DRAIN: Duration = Duration::from_secs(25);
/// A busy API server takes about this many writes of claims in a tenth of a second.
const WRITES_PER_TURN: usize = 2;

/// The step that the replacement of one machine has reached.
enum Move {
    Validating { until: Instant },
    Launching { claim: String },
    Draining { until: Instant },
    Deleting,
}

/// Replaces every machine as the disruption controller would, and says how long that took.
async fn roll(rig: &mut Rig) -> Duration {
    let (start, mut old, mut moves) = (Instant::now(), rig.names(), BTreeMap::new());
    while !(old.is_empty() && moves.is_empty()) {
        let now = Instant::now();
        assert!(now - start < secs(3600), "{}", rig.recent_calls());
        let next = old.split_off(old.len().saturating_sub(BUDGET - moves.len()));
        if !next.is_empty() {
            rig.provider.expect(next.len());
        }
        for name in next {
            let until = now + secs(2);
            moves.insert(name, Move::Validating { until });
        }
        let mut writes = 0;
        for (index, (name, step)) in moves.iter_mut().enumerate() {
            *step = match step {
                _ if writes == WRITES_PER_TURN => break,
                Move::Validating { until } if *until <= now => Move::Launching {
                    claim: rig.claim(SIZE),
                },
                Move::Launching { claim } if rig.claims[claim].ready => Move::Draining {
                    until: now + secs(2) + LONGEST_DRAIN * (index as u32 % 10) / 9,
                },
                Move::Draining { until } if *until <= now => {
                    rig.delete(name);
                    Move::Deleting
                }
                _ => continue,
            };
            writes += 1;
        }
        moves.retain(|name, _| rig.claims.contains_key(name));
        rig.run(Duration::from_millis(100)).await;
    }
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_roll_of_a_thousand_machines_shares_its_reads() {
    // Slow boots are also watched for late failures, which takes two more lists for each tenth.
    for (boot, spread, most_calls, longest) in [(30, 0, 600, 1300), (90, 30, 1250, 2100)] {
        let mut config = warm(recorded());
        (config.timings.boot, config.timings.boot_spread) = (secs(boot), secs(spread));
        let mut rig = Rig::start(config).await;
        rig.claim_many(MACHINES, 100).await;
        rig.until_ready(secs(200)).await;
        let mark = rig.mark();
        let took = roll(&mut rig).await;
        let calls = rig.calls_since(mark);
        let kinds = calls.iter().counts_by(|it| it.operation.to_string());
        assert!(calls.len() <= most_calls, "{kinds:?}");
        assert!(took <= secs(longest), "{took:?}");
        assert_eq!(rig.throttled(), 0);
        rig.audit();
    }
}
