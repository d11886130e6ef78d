//! Lists, lookups and prices.

use super::*;

#[tokio::test(start_paused = true)]
async fn only_akss_own_404_proves_absence() {
    for (body, expected) in [
        (
            flat(
                "NotFound",
                "Could not find the machine in agent pool p: Machine not found",
            ),
            Some(MachineLookup::NotFound),
        ),
        (
            flat("NotFound", "Agent Pool not found"),
            Some(MachineLookup::NoPool),
        ),
        (
            json!({"error": flat("ResourceNotFound", "The Resource 'managedClusters/c' was not found")}),
            None,
        ),
        (json!({"error": flat("ResourceGroupNotFound", "m")}), None),
        (json!("<html>404</html>"), None),
    ] {
        let rig = Rig::answering(404, &body);
        assert_eq!(
            rig.azure
                .machine(&rig.pool.machine("a").unwrap(), Urgent)
                .await
                .ok(),
            expected,
            "{body}"
        );
        rig.script.reply(404, &[], &body);
        assert_eq!(
            rig.azure.machines(&rig.pool, Urgent, None).await.ok(),
            expected.map(|_| None),
            "{body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_odd_machine_does_not_spoil_a_list() {
    let odd = json!({"name": "b", "zones": 7, "properties": {"provisioningState": "Napping", "tags": {"n": 1}, "status": []}});
    let rig = Rig::answering(
        200,
        json!({"value": [{"name": "a"}, null, odd, {"id": "/x/machines/A"}]}),
    );
    let machines = rig
        .azure
        .machines(&rig.pool, Urgent, None)
        .await
        .unwrap()
        .unwrap();
    let seen: Vec<_> = (machines.items().iter())
        .map(|machine| (machine.name.as_str(), machine.state.to_string()))
        .collect();
    assert_eq!(seen, [("A", "Unknown".into()), ("b", "Napping".into())]);
}

#[tokio::test(start_paused = true)]
async fn prices_are_those_of_linux_vms_and_their_disks() {
    let row = |product, sku, price| json!({"armSkuName": "Standard_D14", "productName": product, "skuName": sku, "meterName": sku, "retailPrice": price});
    let rows = [
        row("D Series", "D14", 1.5),
        row("D Series", "D14 Spot", 0.2),
        row("D Series", "D14 Low Priority", 3.0),
        row("D Series Windows", "D14", 2.6),
        row("D Series Windows", "D14 Spot", 0.4),
    ];
    let rig = Rig::answering(200, json!({"Items": rows, "NextPageLink": null}));
    let disk = |meter, price| json!({"productName": "Standard SSD Managed Disks", "meterName": meter, "retailPrice": price});
    let disks = [
        disk("E10 LRS Disk", 7.3),
        disk("E10 ZRS Disk", 20.0),
        disk("E10 LRS Disk Mount", 30.0),
    ];
    // A list of disks that is refused costs none of the other prices.
    (rig.script.reply(400, &[], json!({}))).reply(200, &[], json!({"Items": disks}));
    let prices = rig.azure.prices("westus").await.unwrap();
    assert_eq!(
        prices
            .disks
            .hourly(&Default::default(), &Default::default()),
        0.01
    );
    assert_eq!(
        CapacityType::ALL.map(|kind| prices.get("Standard_D14", kind)),
        [Some(0.2), Some(1.5)]
    );
    assert!(
        rig.script
            .last()
            .uri()
            .query()
            .unwrap()
            .ends_with("armRegionName%20eq%20%27westus%27")
    );
}

#[tokio::test(start_paused = true)]
async fn each_way_of_asking_for_the_vm_state_is_tried_on_every_page() {
    let page = json!({"value": [{"name": "a", "properties": {"provisioningState": "Succeeded"}}], "nextLink": "?skipToken=1"});
    let rig = Rig::answering(400, flat("InvalidParameter", "Unknown $expand"));
    for _ in 0..2 {
        rig.script
            .reply(200, &[], &page)
            .reply(200, &[], json!({"value": []}));
        assert_eq!(
            rig.azure
                .machines(&rig.pool, Urgent, None)
                .await
                .unwrap()
                .unwrap()
                .items()
                .len(),
            1
        );
    }
    let asked = rig.script.asked.lock();
    let expand = asked.iter().map(|(_, request)| {
        request
            .uri()
            .query()
            .unwrap()
            .split_once("expand=")
            .map_or("", |(_, value)| value)
    });
    assert_eq!(
        expand.collect::<Vec<_>>(),
        [
            "instanceView",
            "properties.status.vmState",
            "properties.status.vmState",
            "",
            ""
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_list_stops_at_the_last_machine_sought_and_is_then_no_whole_list() {
    for (sought, pages, is_whole) in [("a", 1, false), ("b", 2, false), ("c", 3, true)] {
        let link = |page| format!("?skipToken={page}");
        let rig = Rig::answering(200, json!({"value": [{"name": "A"}], "nextLink": link(2)}));
        rig.script
            .reply(
                200,
                &[],
                json!({"value": [{"name": "b"}], "nextLink": link(3)}),
            )
            .reply(200, &[], json!({"value": []}));
        let sought = ["a".to_owned(), sought.to_owned()].into();
        let listed = rig.azure.machines(&rig.pool, Urgent, Some(&sought)).await;
        assert_eq!(listed.unwrap().unwrap().whole().is_some(), is_whole);
        assert_eq!(rig.script.asked.lock().len(), pages);
    }
}
