//! `windlass retry`.

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::{Install, OrderArgs, UNCONFIRMED};
use crate::api::text::line;
use crate::cli::output::table;
use crate::controllers::retry::CONFIG_MAP;
use crate::controllers::retry::decide::{Forgotten, forget, receipt};
use crate::controllers::stored_state::StoredState;
use crate::model::pause::scope_key;

#[derive(Serialize)]
struct Report {
    /// Whether the leader has said that it has forgotten.
    confirmed: bool,
    /// As of just before the request. `None` if the stored state could not be read.
    forgotten: Option<Forgotten>,
}

pub async fn run(order: OrderArgs) -> Result<String> {
    let pool = order.pool.as_deref();
    let report = order.in_time(async {
        let install = Install::find(&order).await?;
        let spec = install.check_pool(pool).await?;
        let (state, now) = (
            StoredState::fetch(&install.maps).await.ok(),
            Timestamp::now(),
        );
        let request = json!({"at": now, "by": install.caller().await}).to_string();
        let (key, receipt) = (scope_key(pool), receipt(&request));
        install
            .write(CONFIG_MAP, json!({"data": {&key: request}}))
            .await?;
        let is_done = |state: &StoredState| state.retries.get(&key) == Some(&receipt);
        Ok(Report {
            confirmed: install.confirm(CONFIG_MAP, order.wait, is_done).await?,
            forgotten: state.map(|mut state| forget(&mut state, pool, spec.as_ref(), now)),
        })
    });
    order.output.render(&report.await?)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Forgotten {
            offerings,
            pools,
            pods,
        }) = &self.forgotten
        {
            if offerings.is_empty() && pools.is_empty() && *pods == 0 {
                writeln!(f, "No offering was avoided, and no launch was held back.")?;
            }
            if !offerings.is_empty() {
                let rows = offerings.iter().map(|it| {
                    let capacity = it
                        .capacity_type
                        .map_or("both".into(), |kind| kind.to_string());
                    [
                        it.sizes.to_string(),
                        it.zones.to_string(),
                        capacity,
                        it.reason.to_string(),
                    ]
                });
                writeln!(
                    f,
                    "{}",
                    table(["NO LONGER AVOIDED", "WHERE", "CAPACITY", "REASON"], rows)
                )?;
            }
            for pool in pools {
                writeln!(f, "NodePool {} may launch at full speed again.", line(pool))?;
            }
            if *pods > 0 {
                writeln!(
                    f,
                    "Pods that were not bound to their nodes, and may have others: {pods}."
                )?;
            }
        }
        if !self.confirmed {
            writeln!(f, "{UNCONFIRMED}")?;
        }
        Ok(())
    }
}
