//! Recorded Azure traffic and real catalogues, read by the daemon's own client.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use windlass::harness::azure::Urgency::Urgent;
use windlass::harness::azure::*;

const SUBSCRIPTION: &str = "00000000-0000-0000-0000-000000000000";

fn data(name: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../shared/azure/data")
        .join(name);
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    serde_json::from_str(&text.replace("management.azure.com", "arm.invalid")).unwrap()
}

/// Answers with the next exchange, after checking that the request is the recorded one.
struct Tape(Mutex<VecDeque<Value>>);

fn path(exchange: &Value) -> String {
    let url: url::Url = exchange["url"].as_str().unwrap().parse().unwrap();
    url.path().to_lowercase()
}

impl Transport for Tape {
    fn send(
        &self,
        request: http::Request<Bytes>,
    ) -> BoxFuture<'_, Result<http::Response<Bytes>, TransportError>> {
        // One recording stops before its list's empty last page.
        let last_page = || {
            assert!(
                request.uri().query().unwrap().contains("skipToken"),
                "{} is not recorded",
                request.uri()
            );
            json!({"method": "GET", "url": request.uri().to_string(), "status": 200, "response_body": {"value": []}})
        };
        let exchange = self.0.lock().pop_front().unwrap_or_else(last_page);
        assert_eq!(exchange["method"], request.method().as_str());
        assert_eq!(path(&exchange), request.uri().path().to_lowercase());
        let mut reply =
            http::Response::builder().status(exchange["status"].as_u64().unwrap() as u16);
        for (name, value) in exchange["headers"].as_object().into_iter().flatten() {
            reply = reply.header(name, value.as_str().unwrap());
        }
        let body = Some(&exchange["response_body"])
            .filter(|body| !body.is_null())
            .map(Value::to_string);
        Box::pin(std::future::ready(Ok(reply
            .body(body.unwrap_or_default().into())
            .unwrap())))
    }
}

fn client(exchanges: Value) -> (Arc<Tape>, Azure) {
    let tape = Arc::new(Tape(Mutex::new(serde_json::from_value(exchanges).unwrap())));
    (
        tape.clone(),
        Azure::over(Arm::over(
            tape,
            &BudgetSettings::default(),
            Arc::new(|| true),
        )),
    )
}

/// What the client made of a recording.
#[derive(Default)]
struct Replay {
    steps: Vec<String>,
    machines: Vec<Machine>,
    pools: Vec<Pool>,
}

impl Replay {
    fn machine(&mut self, machine: Machine) -> String {
        self.machines.push(machine.clone());
        format!("machine {}", machine.state)
    }

    fn pool(&mut self, pool: Pool) -> String {
        self.pools.push(pool.clone());
        format!("pool {}", pool.state)
    }
}

/// Makes the typed call that each recorded request stands for.
async fn replay(name: &str) -> Replay {
    let (tape, azure) = client(data(&format!("recordings/{name}.json")));
    let (mut replay, mut operation) = (Replay::default(), None);
    while let Some(next) = { tape.0.lock().front().cloned() } {
        let (path, sent) = (path(&next), &next["request_body"]);
        let segments: Vec<_> = path.split('/').collect();
        let cluster = || ClusterId::new(segments[2], segments[4], segments[8]).unwrap();
        let pool = || cluster().pool(segments[10]).unwrap();
        let step = match (next["method"].as_str().unwrap(), &segments[7..]) {
            ("GET", ["operations", _]) if operation.is_some() => {
                match azure
                    .poll(operation.as_deref().unwrap(), Urgent)
                    .await
                    .unwrap()
                {
                    Progress::Running { .. } => "running".into(),
                    ended => format!("{ended:?}").to_lowercase(),
                }
            }
            // windlass never asks `Location` when there is a status URL, nor polls a machine's PUT.
            ("GET", ["operations" | "operationresults", _]) => {
                tape.0.lock().pop_front();
                continue;
            }
            ("GET", [_, _]) => match azure.cluster(&cluster(), Urgent).await {
                Ok(cluster) => format!(
                    "cluster {} {}",
                    cluster.facts.region,
                    cluster.facts.default_max_pods()
                ),
                Err(failure) => failure.code.unwrap(),
            },
            ("GET", [_, _, _]) => format!(
                "{} pools",
                azure.pools(&cluster(), Urgent).await.unwrap().len()
            ),
            ("GET", [_, _, _, _]) => {
                replay.pool(azure.pool(&pool(), Urgent).await.unwrap().unwrap())
            }
            ("GET", [.., "machines"]) => format!(
                "{} machines",
                azure
                    .machines(&pool(), Urgent, None)
                    .await
                    .unwrap()
                    .unwrap()
                    .items()
                    .len()
            ),
            ("GET", [.., name]) => match azure
                .machine(&pool().machine(name).unwrap(), Urgent)
                .await
                .unwrap()
            {
                MachineLookup::Found(machine) => replay.machine(*machine),
                other => format!("{other:?}"),
            },
            ("PUT", [_, _, _, _]) => {
                match azure
                    .put_pool(
                        azure.pool_permit(&pool()).await,
                        &pool(),
                        &sent["properties"],
                        None,
                    )
                    .await
                {
                    PoolWrite::Accepted { operation: started } => operation = started,
                    other => panic!("{other:?}"),
                }
                replay.pool(serde_json::from_value(next["response_body"].clone()).unwrap())
            }
            ("PUT", [.., name]) => {
                let machine = NewMachine {
                    name,
                    zone: Zone::REGIONAL,
                    tags: &Default::default(),
                };
                let (permit, template) = (
                    azure.permit(&pool(), Urgent).await,
                    MachineTemplate::new(sent["properties"].clone()),
                );
                operation = None;
                match azure
                    .create_machines(permit, &pool(), &template, &[machine])
                    .await
                {
                    Created::Accepted(machine) => replay.machine(*machine.unwrap()),
                    other => panic!("{other:?}"),
                }
            }
            _ => {
                let names: Vec<String> =
                    serde_json::from_value(sent["machineNames"].clone()).unwrap();
                match azure
                    .delete_machines(azure.permit(&pool(), Urgent).await, &pool(), &names)
                    .await
                {
                    Deleted::Accepted(started) => operation = started,
                    other => panic!("{other:?}"),
                }
                "deleting".into()
            }
        };
        replay.steps.push(step);
    }
    replay
}

#[tokio::test(start_paused = true)]
async fn machine_add() {
    let Replay {
        steps,
        machines,
        pools,
    } = replay("machine-add").await;
    assert_eq!(
        steps.join(", "),
        "pool Creating, running, succeeded, pool Succeeded, NotFound, machine Creating, machine Succeeded, 1 machines"
    );
    assert!(pools[1].has("mode", "Machines"));
    let machine = &machines[1];
    assert_eq!(
        (machine.size.as_deref(), machine.zone, machine.spot),
        (Some("Standard_D4s_v4"), None, false)
    );
    assert!(machine.provider_id.is_none() && machine.node_name.as_ref().unwrap().ends_with("-vm1"));
}

#[tokio::test(start_paused = true)]
async fn machine_add_spot() {
    let Replay {
        steps, machines, ..
    } = replay("machine-add-spot").await;
    assert_eq!(steps, ["machine Creating", "machine Succeeded"]);
    let machine = &machines[1];
    let vm = "providers/Microsoft.Compute/virtualMachines/aks-c000003-machinetest1-30675759-vm";
    let group = "resourceGroups/mc_clitest000001_cliakstest000002_westus2";
    assert_eq!(
        machine.provider_id,
        Some(format!(
            "azure:///subscriptions/{SUBSCRIPTION}/{group}/{vm}"
        ))
    );
    assert_eq!(
        (
            machine.zone,
            machine.spot,
            machine.kubernetes_version.as_deref()
        ),
        (Some(Zone(1)), true, Some("1.34.4"))
    );
    assert!(
        machine.created.is_some()
            && machine.failure().is_none()
            && machine.drift.is_none()
            && !machine.vm_deleted
    );
}

#[tokio::test(start_paused = true)]
async fn machine_update() {
    let Replay {
        steps, machines, ..
    } = replay("machine-update").await;
    assert_eq!(
        steps,
        ["machine Succeeded", "machine Updating", "1 machines"]
    );
    assert_ne!(machines[0].tags, machines[1].tags);
}

#[tokio::test(start_paused = true)]
async fn delete_machines() {
    assert_eq!(
        replay("delete-machines").await.steps.join(", "),
        "ResourceNotFound, cluster westus2 110, 1 pools, pool Creating, running, succeeded, pool Succeeded, \
         4 machines, deleting, running, succeeded, 2 machines"
    );
}

#[tokio::test(start_paused = true)]
async fn pool_labels() {
    let Replay { steps, pools, .. } = replay("pool-labels").await;
    assert_eq!(steps.iter().filter(|step| *step == "succeeded").count(), 2);
    assert_eq!(
        pools[2].properties["nodeLabels"],
        json!({"label1": "value1"})
    );
    assert!(pools.last().unwrap().properties["nodeLabels"].is_null());
}

#[tokio::test(start_paused = true)]
async fn spot_pool() {
    let Replay { pools, .. } = replay("spot-pool").await;
    let pool = pools.last().unwrap();
    assert!(pool.state.is_settled() && pool.has("scaleSetPriority", "spot"));
}

#[tokio::test(start_paused = true)]
async fn vms_pool() {
    let Replay { pools, .. } = replay("vms-pool").await;
    let states: Vec<_> = pools.iter().map(|pool| pool.state.to_string()).collect();
    assert_eq!(
        states,
        [
            "Creating",
            "Succeeded",
            "Scaling",
            "Succeeded",
            "Updating",
            "Succeeded"
        ]
    );
    assert!(!pools[2].state.is_settled() && pools[2].text("vmSize").is_none());
}

#[tokio::test(start_paused = true)]
async fn vmss_machines() {
    let Replay {
        steps, machines, ..
    } = replay("vmss-machines").await;
    assert_eq!(steps, ["2 machines", "machine Unknown"]);
    assert!(
        machines[0]
            .provider_id
            .as_ref()
            .unwrap()
            .ends_with("/virtualMachineScaleSets/aks-c000003-03975068-vmss/virtualMachines/0")
    );
}

fn serving(provider_path: &str, file: &str) -> Azure {
    let url = format!("https://arm.invalid/subscriptions/s/providers/{provider_path}");
    client(json!([{"method": "GET", "url": url, "status": 200, "response_body": data(&format!("catalog/{file}.json"))}])).1
}

#[tokio::test(start_paused = true)]
async fn real_catalogues() {
    let sizes = async |file, region| {
        serving("Microsoft.Compute/skus", file)
            .sizes("s", region, Urgent)
            .await
            .unwrap()
    };
    let west = sizes("skus-westus", "westus").await;
    assert_eq!(
        (
            west.len(),
            west.iter().filter(|size| size.restricted).count()
        ),
        (732, 63)
    );

    let east = sizes("skus-eastus-2020", "eastus").await;
    let size = |name| east.iter().find(|size| size.name == name).unwrap();
    let d2 = size("Standard_D2s_v3");
    assert_eq!(
        (east.len(), d2.vcpus, d2.memory_gib, d2.ephemeral_os_bytes),
        (377, 2, 8.0, 50 << 30)
    );
    assert!(
        d2.zones.iter().eq(&[Zone(1), Zone(2), Zone(3)])
            && d2.ultra_ssd == d2.zones
            && d2.spot
            && d2.gen2
    );
    assert!(size("Standard_DS2_v2_Promo").zones.is_empty());

    let images = serving(
        "Microsoft.ContainerService/locations/eastus/nodeImageVersions",
        "node-image-versions",
    );
    assert_eq!(
        images
            .node_image_versions("s", "eastus", Urgent)
            .await
            .unwrap()
            .len(),
        56
    );
    let quota = serving("Microsoft.Compute/locations/eastus/usages", "usages-eastus")
        .quota("s", "eastus", Urgent)
        .await;
    assert!(format!("{:?}", quota.unwrap()).contains("7067"));
}
