//! Creates, deletes and tags.

use super::*;

#[tokio::test(start_paused = true)]
async fn one_machine_is_a_plain_put_that_only_creates() {
    let rig = Rig::answering(
        201,
        json!({"name": "a", "properties": {"provisioningState": "Creating", "status": {}}}),
    );
    assert!(
        matches!(rig.create(&["a"]).await, Created::Accepted(Some(machine)) if machine.state == ProvisioningState::Creating)
    );
    let sent = rig.script.last();
    assert!(
        sent.uri()
            .path()
            .ends_with("/managedClusters/c/agentPools/p/machines/a")
    );
    assert_eq!(
        (
            &sent.headers()["if-none-match"],
            sent.headers().get("batchputmachine")
        ),
        (&"*".parse().unwrap(), None)
    );
    assert_eq!(rig.body()["zones"], json!(["1"]));
    assert_eq!(
        rig.body()["properties"]["tags"]["owner"],
        "Zoë \u{1f680}\r\n"
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_lists_every_machine_in_an_ascii_header() {
    let rig = Rig::answering(200, "not a machine");
    assert!(matches!(
        rig.create(&["a", "b"]).await,
        Created::Accepted(None)
    ));
    let header: Value = serde_json::from_str(
        rig.script.last().headers()["batchputmachine"]
            .to_str()
            .unwrap(),
    )
    .unwrap();
    let tags = json!({"owner": "Zoë \u{1f680}\r\n"});
    let entries = json!([{"machineName": "a", "zones": ["1"], "tags": tags}, {"machineName": "b", "zones": [], "tags": tags}]);
    assert_eq!(header, json!({"batchMachines": entries}));
}

#[tokio::test(start_paused = true)]
async fn both_batch_errors_name_the_machines_that_failed() {
    let details = |code, target| json!([{"code": code, "message": "m", "target": target}]);
    let client = json!({"code": "BatchMachineClientError", "message": "m", "details": details("SkuNotAvailable", "B")});
    let Created::Partial(failed) = Rig::answering(400, client).create(&["a", "b"]).await else {
        panic!("not partial")
    };
    let [(name, failure)] = &failed[..] else {
        panic!("{failed:?}")
    };
    assert_eq!(
        (name.as_str(), failure.request_id.as_deref()),
        ("b", Some("request-1"))
    );
    assert_eq!(
        failure.avoid.unwrap().duration.as_secs(),
        3600,
        "Spot is tried again after an hour"
    );

    let internal = |target| {
        flat(
            "BatchMachineInternalServerError",
            &json!({"details": details("InternalOperationError", target)}).to_string(),
        )
    };
    let created = Rig::answering(500, internal("a")).create(&["a", "b"]).await;
    assert!(
        matches!(created, Created::Partial(failed) if failed[0].0 == "a" && failed[0].1.is_transient())
    );
    assert!(matches!(
        Rig::answering(500, internal("")).create(&["a", "b"]).await,
        Created::Unknown(_)
    ));
}

#[tokio::test(start_paused = true)]
async fn a_create_is_tried_once_and_says_whether_azure_may_have_acted() {
    for (status, body, expected) in [
        (400, flat("VMSizeNotSupported", "m"), "Refused"),
        (
            400,
            flat(
                "InvalidParameter",
                "The BatchPutMachine header is not allowed",
            ),
            "HeaderRefused",
        ),
        (
            400,
            json!(
                "<h2>Bad Request - Request Too Long</h2>The size of the request headers is too long."
            ),
            "HeaderTooLarge",
        ),
        (431, json!(""), "HeaderTooLarge"),
        (401, flat("ExpiredAuthenticationToken", "m"), "Retry"),
        (403, flat("AuthorizationFailed", "m"), "Retry"),
        (403, flat("RequestDisallowedByPolicy", "m"), "Refused"),
        (403, flat("LinkedAuthorizationFailed", "m"), "Refused"),
        (404, flat("NotFound", "Agent Pool not found"), "NoPool"),
        (
            404,
            flat(
                "ResourceNotFound",
                "The Resource 'managedClusters/c' was not found",
            ),
            "Retry",
        ),
        (
            409,
            flat("OperationNotAllowed", "an upgrade is in progress"),
            "Retry",
        ),
        (
            409,
            flat(
                "OperationNotAllowed",
                "exceeding approved LowPriorityCores quota",
            ),
            "Refused",
        ),
        (412, json!(""), "Exists"),
        (429, flat("AllocationFailed", "m"), "Retry"),
        (408, json!(""), "Unknown"),
        (502, json!("<html>"), "Unknown"),
    ] {
        let rig = Rig::answering(status, &body);
        let created = format!("{:?}", rig.create(&["a", "b"]).await);
        assert!(created.starts_with(expected), "{status} {body}: {created}");
        assert_eq!(rig.script.count(), 1);
    }
    let rig = Rig::new();
    rig.script
        .fail(TransportError::Connect("refused".into()))
        .fail(TransportError::Lost("reset".into()));
    assert!(matches!(rig.create(&["a"]).await, Created::Retry(_)));
    assert!(matches!(rig.create(&["a"]).await, Created::Unknown(_)));
    assert!(
        matches!(rig.create(&["a"]).await, Created::Unknown(_)),
        "a hung connection"
    );
    assert!(matches!(rig.create(&["a/../b"]).await, Created::Refused(_)));
}

#[tokio::test(start_paused = true)]
async fn a_delete_of_nothing_is_told_from_a_refusal() {
    let gone = flat(
        "InvalidParameter",
        "Cannot find any valid machines to delete. Valid: b",
    );
    assert!(matches!(
        Rig::answering(400, gone).delete().await,
        Deleted::NoneFound
    ));
    assert!(matches!(
        Rig::answering(400, flat("InvalidParameter", "m"))
            .delete()
            .await,
        Deleted::Refused(_)
    ));
    assert!(matches!(
        Rig::answering(504, "").delete().await,
        Deleted::Unknown(_)
    ));
}

#[tokio::test(start_paused = true)]
async fn retagging_echoes_the_machine_under_its_etag() {
    let properties = json!({
        "eTag": "e1", "resourceId": "/vm", "hardware": {"vmSize": "s", "gpuInstanceProfile": ""},
        "kubernetes": {"nodeName": "n", "nodeInitializationTaints": null, "nodeLabels": {"empty": ""}}, "tags": {"theirs": ""},
    });
    let machine = json!({"name": "a", "properties": properties});
    let rig = Rig::answering(200, &machine);
    rig.script.reply(200, &[], "{}").reply(200, &[], &machine);
    let id = rig.pool.machine("a").unwrap();
    assert!(
        rig.azure
            .retag_machine(&id, Urgent, |tags| drop(
                tags.insert("ours".into(), "1".into())
            ))
            .await
            .unwrap()
    );
    assert_eq!(rig.script.last().headers()["if-match"], "e1");
    let sent = json!({"hardware": {"vmSize": "s"}, "kubernetes": {"nodeLabels": {"empty": ""}}, "tags": {"ours": "1", "theirs": ""}});
    assert_eq!(rig.body(), json!({"properties": sent}));
    assert!(!rig.azure.retag_machine(&id, Urgent, |_| ()).await.unwrap());
}
