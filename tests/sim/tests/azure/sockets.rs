use std::collections::HashMap;

use anyhow::Result;
use tempfile::TempDir;
use windlass_sim::{
    azure::{Credential, Step, tls::Authority},
    tools,
};

use super::*;

struct Served {
    azure: Azure,
    env: HashMap<String, String>,
    http: reqwest::Client,
    dir: TempDir,
}

async fn serve(credential: Credential) -> Result<Served> {
    let (dir, authority) = (TempDir::new()?, Authority::new()?);
    let mut config = Config {
        credential,
        ..Config::default()
    };
    (config.timings.boot, config.timings.delete) =
        (Duration::from_millis(200), Duration::from_millis(200));
    let azure = Azure::start(config, dir.path(), &authority).await?;
    let root = reqwest::Certificate::from_pem(authority.cert_pem().as_bytes())?;
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([root])
        .build()?;
    Ok(Served {
        env: azure.env().into_iter().collect(),
        azure,
        http,
        dir,
    })
}

impl Served {
    async fn token(&self, proof: &[(&str, &str)]) -> Result<reqwest::Response> {
        let url = format!(
            "{}/{}/oauth2/v2.0/token",
            self.env["AZURE_AUTHORITY_HOST"], self.env["AZURE_TENANT_ID"]
        );
        let usual = [
            ("grant_type", "client_credentials"),
            ("client_id", &self.env["AZURE_CLIENT_ID"]),
            ("scope", "https://management.azure.com/.default"),
        ];
        Ok(self
            .http
            .post(url)
            .form(&[&usual, proof].concat())
            .send()
            .await?)
    }

    async fn cluster(&self, token: &Value) -> reqwest::Result<reqwest::Response> {
        let url = format!(
            "{}{}?api-version=2026-09-01",
            self.azure.endpoint(),
            self.env["AZURE_CLUSTER_ID"]
        );
        self.http
            .get(url)
            .bearer_auth(text(&token["access_token"]))
            .send()
            .await
    }

    async fn control(&self, method: &str, path: &str, body: Value) -> Result<(u16, Value)> {
        let request = self.http.request(
            method.parse()?,
            format!("{}{path}", self.env["WINDLASS_SIM_URL"]),
        );
        let response = request.body(body.to_string()).send().await?;
        Ok((response.status().as_u16(), response.json().await?))
    }
}

#[tokio::test]
async fn each_credential_gets_a_token_that_works() -> Result<()> {
    let served = serve(Credential::ClientSecret).await?;
    assert_eq!(
        served.token(&[("client_secret", "wrong")]).await?.status(),
        401
    );
    let secret = [("client_secret", &*served.env["AZURE_CLIENT_SECRET"])];
    assert_eq!(
        served
            .cluster(&served.token(&secret).await?.json().await?)
            .await?
            .status(),
        200
    );
    served
        .control("POST", "/faults", json!({"kind": "bad-credential"}))
        .await?;
    assert_eq!(served.token(&secret).await?.status(), 401);

    let served = serve(Credential::WorkloadIdentity).await?;
    let assertion = std::fs::read_to_string(&served.env["AZURE_FEDERATED_TOKEN_FILE"])?;
    let proof = [
        (
            "client_assertion_type",
            "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        ),
        ("client_assertion", &assertion),
    ];
    assert_eq!(
        served
            .cluster(&served.token(&proof).await?.json().await?)
            .await?
            .status(),
        200
    );

    let served = serve(Credential::ManagedIdentity).await?;
    let url = format!(
        "{}/metadata/identity/oauth2/token?api-version=2018-02-01&resource=https://management.azure.com",
        served.env["AZURE_IMDS_ENDPOINT"]
    );
    assert_eq!(served.http.get(&url).send().await?.status(), 400);
    let token: Value = served
        .http
        .get(&url)
        .header("Metadata", "true")
        .send()
        .await?
        .json()
        .await?;
    assert_eq!(
        (
            text(&token["expires_in"]),
            served.cluster(&token).await?.status().as_u16()
        ),
        ("3600", 200)
    );
    Ok(())
}

#[tokio::test]
async fn a_client_can_sign_in_as_msal_does() -> Result<()> {
    let served = serve(Credential::ClientSecret).await?;
    let discover = |tenant: &str| {
        let host = &served.env["AZURE_AUTHORITY_HOST"];
        let url = format!("{host}/{tenant}/v2.0/.well-known/openid-configuration?any=query");
        served.http.get(url).send()
    };
    assert_eq!(discover("another").await?.status(), 400);
    let found = discover(&served.env["AZURE_TENANT_ID"]).await?;
    let found: Value = found.json().await?;
    let arm = "https://management.azure.com/.default";
    for (scope, status) in [
        (format!("{arm} openid offline_access profile"), 200),
        (format!("{arm} https://vault.azure.net/.default"), 400),
        ("openid profile".into(), 400),
    ] {
        let request = served.http.post(text(&found["token_endpoint"])).form(&[
            ("grant_type", "client_credentials"),
            ("client_id", &served.env["AZURE_CLIENT_ID"]),
            ("client_secret", &served.env["AZURE_CLIENT_SECRET"]),
            ("scope", &scope),
        ]);
        assert_eq!(request.send().await?.status(), status, "{scope}");
    }
    assert!(served.azure.requests().is_empty());
    Ok(())
}

#[tokio::test]
async fn the_control_api_steers_azure_and_stays_out_of_the_request_log() -> Result<()> {
    let served = serve(Credential::default()).await?;
    assert_eq!(
        served
            .control("POST", "/machines", json!({"name": "a", "spot": true}))
            .await?
            .0,
        200
    );
    for action in ["drift", "evict"] {
        assert_eq!(
            served
                .control("POST", &format!("/machines/a/{action}"), Value::Null)
                .await?
                .0,
            200
        );
        assert_eq!(
            served
                .control("POST", &format!("/machines/b/{action}"), Value::Null)
                .await?
                .0,
            404
        );
    }
    assert_eq!(
        served.control("GET", "/machines", Value::Null).await?.1[0]["properties"]["status"]["driftAction"],
        "Recreate"
    );
    assert_eq!(
        served
            .control("PATCH", "/switches", json!({"listLag": "5s"}))
            .await?
            .1["listLag"],
        "5s"
    );
    assert_eq!(
        served
            .control("PATCH", "/switches", json!({"listLag": "1s", "x": 1}))
            .await?
            .0,
        400
    );
    assert_eq!(
        served
            .azure
            .set_switches(|switches| switches.list_lag.as_secs()),
        5
    );
    let (status, refusal) = served
        .control("POST", "/faults", json!({"kind": "flood"}))
        .await?;
    assert!(status == 400 && text(&refusal["error"]).contains("stockout"));
    assert_eq!(
        served
            .control(
                "POST",
                "/faults",
                json!({"kind": "stockout", "size": SIZE, "zone": 1, "priority": "spot", "count": 2})
            )
            .await?
            .0,
        200
    );

    let token = json!({"access_token": served.azure.token()});
    served
        .control(
            "POST",
            "/faults",
            json!({"kind": "lose-reply", "operation": "get-cluster"}),
        )
        .await?;
    assert!(
        served.cluster(&token).await.is_err(),
        "the connection is cut"
    );
    served.control("DELETE", "/faults", Value::Null).await?;
    served
        .control("POST", "/faults", json!({"kind": "throttle"}))
        .await?;
    assert_eq!(served.cluster(&token).await?.status(), 429);

    let log = std::fs::read_to_string(served.dir.path().join("requests.jsonl"))?;
    let lines: Vec<Value> = log
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    assert_eq!(
        lines.iter().map(|line| &line["status"]).collect::<Vec<_>>(),
        [200, 429]
    );
    assert_eq!(
        (text(&lines[0]["method"]), text(&lines[0]["path"])),
        ("GET", &*served.env["AZURE_CLUSTER_ID"])
    );
    assert!(lines[0]["time"].as_f64() < lines[1]["time"].as_f64());
    Ok(())
}

#[tokio::test]
async fn microsofts_python_sdk_creates_gets_lists_and_deletes_machines() -> Result<()> {
    let served = serve(Credential::ClientSecret).await?;
    served.azure.set_switches(|switches| switches.page_size = 2);
    let mut python = tools::python()?;
    python
        .arg(tools::repository().join("tests/sim/tests/azure/sdk.py"))
        .env_clear()
        .envs(&served.env);
    tools::output(python).await?;
    let count = |step: Step| {
        served
            .azure
            .changes()
            .iter()
            .filter(|change| change.step == step)
            .count()
    };
    assert_eq!(
        (
            count(Step::Created),
            count(Step::Updated),
            count(Step::Deleted)
        ),
        (4, 1, 3)
    );
    assert_eq!(
        served.azure.violations().len(),
        0,
        "{:?}",
        served.azure.violations()
    );
    Ok(())
}
