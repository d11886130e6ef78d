//! What real nodes teach about the estimates.

use super::*;

#[test]
fn a_shortfall_carries_over_to_other_sizes_and_a_surplus_does_not() {
    let sizes = catalog([size("D2s_v5", 2, 8.0), size("D4s_v5", 4, 16.0)]);
    let (class, estimated) = (class(json!({})), types(&sizes, json!({})));
    let seen = |cpu, memory| Observation {
        class_hash: class.drift_hash(),
        size: "Standard_D2s_v5".into(),
        allocatable: &estimated[0].allocatable + &Resources::new(cpu, memory, 0),
        ..Observation::default()
    };
    let mut learned = Learned::default();
    assert!(learned.learn([seen(-200, 900 * MIB), seen(-100, 300 * MIB)]));
    assert!(!learned.learn([]), "what was learned outlasts its nodes");
    let learned: Learned = serde_json::from_value(json!(learned)).unwrap();

    let errors = |class| {
        let corrected = sizes.instance_types(class, &ClusterFacts::default(), &learned);
        [0, 1].map(|at| &corrected[at].allocatable - &estimated[at].allocatable)
    };
    assert_eq!(
        errors(&class),
        [
            Resources::new(-200, 300 * MIB, 0),
            Resources::new(-200, 0, 0)
        ]
    );
    let other = self::class(json!({"imageFamily": "AzureLinux"}));
    assert!(errors(&other).iter().all(Resources::is_zero));
}

#[test]
fn an_unseen_size_gets_the_daemons_that_all_seen_sizes_got() {
    let seen = |size: &str, sets: &[&str]| Observation {
        pool: Some("a".into()),
        size: size.into(),
        daemons: Daemons {
            unforeseen: sets.iter().map(|&set| set.into()).collect(),
            ..Daemons::default()
        },
        ..Observation::default()
    };
    let mut learned = Learned::default();
    learned.learn([seen("plain", &["cni"]), seen("gpu", &["cni", "driver"])]);
    assert_eq!(learned.daemons("a", "gpu").unforeseen.len(), 2);
    assert_eq!(learned.daemons("a", "unseen"), seen("", &["cni"]).daemons);
    assert_eq!(learned.daemons("b", "plain"), Daemons::default());
}
