//! The least that the buckets allow.

use serde::Serialize;

use crate::azure::Config;

/// Machines in a batch, and on a page.
const FIFTY: usize = 50;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Floor {
    /// Full batches, and one list to learn which VM is which.
    pub calls_up: usize,
    pub list_pages: usize,
    pub accepted_seconds: f64,
    pub ready_seconds: f64,
}

pub fn floor(counts: &[usize], config: &Config) -> Floor {
    let puts: usize = counts.iter().map(|count| count.div_ceil(FIFTY)).sum();
    let list_pages = counts.iter().sum::<usize>().div_ceil(FIFTY) + 1;
    let bucket = config.throttles.aks;
    let time = |calls: usize| {
        calls.saturating_sub(bucket.size as usize) as f64
            / (bucket.per_second - config.throttles.neighbour)
    };
    Floor {
        calls_up: puts + list_pages,
        list_pages,
        accepted_seconds: time(puts),
        ready_seconds: (time(puts) + config.timings.boot.as_secs_f64())
            .max(time(puts + list_pages)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_has_its_own_batches_and_all_share_the_list() {
        assert_eq!(floor(&[70, 30], &Config::default()).calls_up, 3 + 3);
    }
}
