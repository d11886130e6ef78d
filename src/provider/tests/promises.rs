//! One claim, one machine; no leak; only ours.

use windlass_sim::azure::{
    Config, Fault, FaultKind, Operation, Seed, Step, Support, Switches, VmKind,
};

use super::rig::{Rig, SIZE, secs};
use crate::api::Reason;
use crate::provider::{InstanceState, Origin};

fn with(switches: Switches) -> Config {
    Config {
        switches,
        ..Config::default()
    }
}

fn on(kind: FaultKind, operation: Operation) -> Fault {
    Fault::new(kind).operation(operation).count(1)
}

async fn rig_with_machines(count: usize) -> Rig {
    let mut rig = Rig::start(Config::default()).await;
    rig.claim_many(count, 1000).await;
    rig.until_ready(secs(30)).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn machines_come_fail_and_go_under_every_unknown() {
    for (name, switches) in Switches::alternatives() {
        println!("{name}");
        let mut rig = Rig::start(with(switches)).await;
        rig.azure
            .add_fault(Fault::new(FaultKind::Stockout).count(2));
        rig.claim_many(24, 1000).await;
        rig.run(secs(2)).await;
        for early in rig.names().iter().step_by(6) {
            rig.delete(early);
        }
        rig.until_ready(secs(90)).await;
        assert!(rig.claims.len() >= 18, "{:?}", rig.failed);
        rig.audit();

        // One goes behind our back, and is then named in a delete with the others.
        rig.azure.remove_machine(&rig.names()[3]).unwrap();
        rig.delete_all(1000).await;
        rig.until_empty(secs(60)).await;
        rig.audit();
    }
}

#[tokio::test(start_paused = true)]
async fn a_header_that_fails_costs_a_few_calls_and_is_tried_again_later() {
    for support in [Support::Ignored, Support::Refused] {
        let mut rig = Rig::start(with(Switches {
            batch_header: support,
            ..Switches::default()
        }))
        .await;
        rig.claim_many(40, 1000).await;
        rig.until_ready(secs(20)).await;
        assert_eq!(rig.claims.len(), 40);
        assert!(
            rig.count(0, Operation::PutMachine) <= 40 + 6,
            "{}",
            rig.recent_calls()
        );
        for machine in rig.azure.machines() {
            assert_eq!(
                machine.zone,
                Some(rig.claims[&machine.name].spec.zone.to_string())
            );
        }

        rig.azure
            .set_switches(|switches| switches.batch_header = Support::Honoured);
        rig.run(secs(1800)).await;
        let mark = rig.mark();
        rig.claim_many(40, 1000).await;
        rig.until_ready(secs(20)).await;
        assert!(rig.count(mark, Operation::PutMachine) <= 2);
        rig.audit();
    }
}

#[tokio::test(start_paused = true)]
async fn a_header_that_stops_working_is_noticed() {
    let mut rig = rig_with_machines(10).await;
    rig.azure
        .set_switches(|switches| switches.batch_header = Support::Ignored);
    rig.claim_many(10, 1000).await;
    rig.until_ready(secs(30)).await;
    assert_eq!(rig.claims.len(), 20);
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_bad_template_is_refused_for_all_at_the_cost_of_a_few_calls() {
    let mut rig = rig_with_machines(1).await;
    let mark = rig.mark();
    rig.azure
        .add_fault(Fault::new(FaultKind::SizeNotSupported).size(SIZE));
    rig.claim_many(120, 10_000).await;
    rig.claim("Standard_D2s_v5");
    rig.until_ready(secs(30)).await;
    assert_eq!(rig.claims.len(), 2);
    assert!(
        rig.failed
            .values()
            .all(|(reason, _)| *reason == Reason::SkuNotAvailable)
    );
    assert!(rig.calls_since(mark).len() <= 20, "{}", rig.recent_calls());
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn the_rest_of_a_batch_survives_its_failed_entries() {
    let mut rig = rig_with_machines(1).await;
    rig.azure
        .add_fault(Fault::new(FaultKind::EntryError).count(2));
    rig.azure
        .add_fault(Fault::new(FaultKind::Stockout).count(3).at_put());
    rig.claim_many(20, 1000).await;
    rig.until_ready(secs(30)).await;
    assert_eq!((rig.claims.len(), rig.failed.len()), (18, 3));
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_create_that_lands_after_its_sender_died_is_not_leaked() {
    let mut rig = rig_with_machines(1).await;
    rig.azure
        .add_fault(on(FaultKind::Slow, Operation::PutMachine).delay(secs(12)));
    let name = rig.claim(SIZE);
    rig.run(secs(1)).await;
    rig.claims.get_mut(&name).unwrap().deleting = true;
    rig.restart(secs(1)).await;
    rig.until_ready(secs(60)).await;
    rig.run(secs(30)).await;
    assert!(
        rig.azure
            .changes()
            .iter()
            .any(|change| change.name == name && change.step == Step::Created)
    );
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_machine_is_adopted_as_it_is_and_a_strangers_is_never_touched() {
    let ours = Seed {
        size: "Standard_D2s_v5".into(),
        ..Seed::karpenter(VmKind::Machine, "sim", "p", "ours")
    };
    let theirs = Seed {
        name: "taken".into(),
        ..Seed::karpenter(VmKind::Machine, "sim", "p", "other")
    };
    let untagged = Seed {
        name: "bare".into(),
        ..Seed::default()
    };
    let mut config = with(Switches {
        if_none_match_ignored: true,
        ..Switches::default()
    });
    config.seeds = vec![ours, theirs, untagged];
    let mut rig = Rig::start(config).await;
    for name in ["ours", "taken", "bare"] {
        rig.claim_named(name, SIZE, false);
    }
    rig.until_ready(secs(10)).await;
    assert_eq!(rig.names(), ["ours"]);
    assert_eq!(
        ["taken", "bare"].map(|name| rig.failed[name].0),
        [Reason::MachineNameTaken; 2]
    );
    assert!(
        rig.azure
            .requests()
            .iter()
            .all(|call| !call.operation.is_write())
    );
}

#[tokio::test(start_paused = true)]
async fn a_stale_reconcile_cannot_bring_a_machine_back_but_a_namesake_can() {
    let mut rig = rig_with_machines(1).await;
    let name = rig.names().remove(0);
    let (spec, origin) = (
        rig.claims[&name].spec.clone(),
        rig.claims[&name].origin.clone(),
    );
    rig.delete(&name);
    rig.until_empty(secs(10)).await;
    assert_eq!(
        rig.provider.create(&rig.id(&name), spec, &origin).state,
        InstanceState::Gone
    );
    rig.run(secs(10)).await;
    rig.audit();
    rig.claim_named(&name, SIZE, false);
    rig.until_ready(secs(10)).await;
    assert_eq!(rig.azure.machines().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_failed_delete_is_shown_and_sent_again() {
    let mut rig = rig_with_machines(3).await;
    rig.azure
        .add_fault(Fault::new(FaultKind::DeleteFails).count(2));
    rig.delete_all(1000).await;
    rig.until("the error shows", secs(10), |rig| {
        rig.claims
            .values()
            .any(|claim| claim.status.error.is_some())
    })
    .await;
    rig.until_empty(secs(30)).await;
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_deletes_failure_stays_shown_while_it_is_repeated() {
    let mut rig = rig_with_machines(1).await;
    rig.azure.add_fault(Fault::new(FaultKind::DeleteFails));
    rig.delete_all(1000).await;
    let is_shown = |rig: &Rig| rig.claims.values().all(|it| it.status.error.is_some());
    rig.until("the error shows", secs(10), is_shown).await;
    for _ in 0..200 {
        rig.run(secs(1) / 10).await;
        assert!(is_shown(&rig));
    }
}

#[tokio::test(start_paused = true)]
async fn shifting_pages_never_pass_a_live_machine_off_as_gone() {
    let switches = Switches {
        shifting_pages: true,
        page_size: 10,
        ..Switches::default()
    };
    let mut rig = Rig::start_with(with(switches), &["--machine-list-interval=1s"]).await;
    rig.azure
        .set_timings(|timings| timings.read_latency = secs(1));
    rig.claim_many(200, 100).await;
    rig.until_ready(secs(300)).await;
    for name in rig.names().iter().take(150) {
        rig.delete(name);
        rig.run(secs(1)).await;
    }
    rig.until_ready(secs(300)).await;
    assert_eq!((rig.claims.len(), rig.failed.len()), (50, 0));
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_silent_node_gets_its_machine_read() {
    let mut rig = rig_with_machines(3).await;
    let names = rig.names();
    rig.azure.remove_vm(&names[0]).unwrap();
    rig.azure.remove_machine(&names[1]).unwrap();
    rig.provider.request_read(&rig.id(&names[2]));
    rig.until("both noticed", secs(8), |rig| rig.claims.len() == 1)
        .await;
    rig.run(secs(400)).await;
    assert_eq!(rig.names(), names[2..]);
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn the_pool_is_made_when_needed_and_is_not_missing_while_its_nodes_live() {
    let mut rig = Rig::start(Config::default()).await;
    assert!(rig.provider.inventory().borrow()[0].machines.is_empty());
    assert_eq!(rig.count(0, Operation::PutPool), 0);
    let name = rig.claim(SIZE);
    rig.until_ready(secs(10)).await;

    rig.azure.remove_pool("windlass").unwrap();
    rig.nodes.lock().insert("still-ready".into(), String::new());
    rig.delete(&name);
    rig.run(secs(120)).await;
    assert!(
        rig.claims[&name]
            .status
            .error
            .as_ref()
            .unwrap()
            .message
            .contains("Ready Nodes")
    );
    rig.nodes.lock().clear();
    rig.until_empty(secs(60)).await;
    assert_eq!(rig.count(0, Operation::PutPool), 1);
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_served_in_the_pool_that_it_names() {
    let seed = Seed {
        pool: "oldpool".into(),
        ..Seed::karpenter(VmKind::Machine, "sim", "p", "old")
    };
    let mut rig = Rig::start(Config {
        seeds: vec![seed],
        ..Config::default()
    })
    .await;
    let id = rig
        .pool
        .cluster()
        .pool("oldpool")
        .unwrap()
        .machine("old")
        .unwrap();
    let origin = Origin {
        claim: "old".into(),
        uid: "1".into(),
        trace: None,
        fresh: false,
    };
    rig.until("gone", secs(10), |rig| {
        rig.provider.delete(&id, &origin).state == InstanceState::Gone
    })
    .await;
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn nothing_is_written_while_the_rival_provisioner_is_on() {
    let mut rig = rig_with_machines(1).await;
    rig.azure
        .set_cluster(|cluster| cluster.auto_provisioning = true);
    rig.run(secs(65)).await;
    rig.delete_all(1000).await;
    let name = rig.claim(SIZE);
    rig.run(secs(120)).await;
    assert_eq!(
        rig.claims[&name].status.state,
        InstanceState::Queued {
            why: Reason::RivalProvisioner
        }
    );
    assert_eq!(rig.provider.blockers()[0].reason, Reason::RivalProvisioner);
    rig.azure
        .set_cluster(|cluster| cluster.auto_provisioning = false);
    rig.until_ready(secs(75)).await;
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_was_looked_for_in_vain_can_then_be_launched() {
    let mut rig = rig_with_machines(1).await;
    let id = rig.id("mine");
    let origin = Origin {
        claim: "mine".into(),
        uid: "uid-2".into(),
        trace: None,
        fresh: false,
    };
    rig.until("not there", secs(5), |rig| {
        rig.provider.track(&id, &origin).state == InstanceState::Gone
    })
    .await;
    rig.provider.forget(&id, &origin);
    rig.claim_named("mine", SIZE, false);
    assert_eq!(rig.claims["mine"].origin.uid, origin.uid);
    rig.until_ready(secs(10)).await;
    assert_eq!(rig.azure.machines().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_machine_whose_claim_was_forced_away_is_left_for_the_orphan_collector() {
    let mut rig = rig_with_machines(1).await;
    let (name, claim) = rig.claims.pop_first().unwrap();
    let id = rig.id(&name);
    rig.provider.forget(&id, &claim.origin);
    rig.run(secs(65)).await;
    assert_eq!(rig.provider.inventory().borrow()[0].machines.len(), 1);
    assert_eq!(rig.provider.status(&id).state, InstanceState::Unknown);
    let orphan = Origin {
        uid: String::new(),
        fresh: false,
        ..claim.origin
    };
    rig.until("gone", secs(10), |rig| {
        rig.provider.delete(&id, &orphan).state == InstanceState::Gone
    })
    .await;
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_comes_back_into_view_has_its_machine_again() {
    let mut rig = rig_with_machines(2).await;
    let [kept, deleted] = [(); 2].map(|()| {
        let (name, claim) = rig.claims.pop_first().unwrap();
        let origin = Origin {
            fresh: false,
            ..claim.origin
        };
        (rig.id(&name), origin)
    });
    for (id, origin) in [&kept, &deleted] {
        rig.provider.forget(id, origin);
        assert_eq!(rig.provider.track(id, origin).state, InstanceState::Gone);
        rig.provider.recall(id, origin);
    }
    rig.until("the delete", secs(60), |rig| {
        assert_ne!(
            rig.provider.track(&kept.0, &kept.1).state,
            InstanceState::Gone
        );
        rig.provider.delete(&deleted.0, &deleted.1).state == InstanceState::Gone
    })
    .await;
    assert_eq!(rig.azure.machines().len(), 1);
    let state = rig.provider.track(&kept.0, &kept.1).state;
    assert!(matches!(state, InstanceState::Present(_)), "{state:?}");
}
