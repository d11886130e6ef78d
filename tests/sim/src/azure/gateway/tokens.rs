//! Entra's token endpoint, the instance metadata one, and the check of bearer tokens.

use std::{collections::HashMap, time::Duration};

use itertools::Itertools;
use serde_json::json;
use uuid::Uuid;

use super::Route;
use crate::azure::{
    wire::{Answer, Reply, Request},
    world::World,
};

const AUDIENCES: [&str; 6] = [
    "https://management.azure.com",
    "https://management.core.windows.net",
    "https://management.usgovcloudapi.net",
    "https://management.core.usgovcloudapi.net",
    "https://management.chinacloudapi.cn",
    "https://management.core.chinacloudapi.cn",
];

/// MSAL asks for these beside the resource's scope.
const OPENID_SCOPES: [&str; 3] = ["openid", "offline_access", "profile"];

/// The one identity, and the tokens given out to it.
pub struct Directory {
    pub tenant: &'static str,
    pub client: &'static str,
    pub secret: String,
    pub assertion: String,
    /// Each token's serial number and expiry.
    tokens: HashMap<String, (usize, Duration)>,
}

impl Default for Directory {
    fn default() -> Self {
        Self {
            tenant: "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee",
            client: "99999999-8888-7777-6666-555555555555",
            secret: format!("sim-secret-{}", Uuid::new_v4()),
            assertion: format!("sim-assertion-{}", Uuid::new_v4()),
            tokens: HashMap::new(),
        }
    }
}

impl Directory {
    pub fn issue(&mut self, expires: Duration) -> String {
        let token = format!("sim-token-{}", Uuid::new_v4());
        self.tokens
            .insert(token.clone(), (self.tokens.len(), expires));
        token
    }

    pub fn expire(&mut self, request: &Request) {
        if let Some((_, expires)) = bearer(request).and_then(|token| self.tokens.get_mut(token)) {
            *expires = Duration::ZERO;
        }
    }

    /// The token's serial number.
    pub fn check(&self, request: &Request, now: Duration) -> Result<usize, Reply> {
        let refuse = |code, message| {
            Err(Reply::arm_error(401, code, message)
                .header("www-authenticate", "Bearer error=\"invalid_token\""))
        };
        match bearer(request).map(|token| self.tokens.get(token)) {
            None => refuse(
                "AuthenticationFailed",
                "Authentication failed. The 'Authorization' header is missing.",
            ),
            Some(None) => refuse("InvalidAuthenticationToken", "The access token is invalid."),
            Some(Some((_, expires))) if *expires <= now => refuse(
                "ExpiredAuthenticationToken",
                "The access token has expired.",
            ),
            Some(Some((serial, _))) => Ok(*serial),
        }
    }
}

fn bearer(request: &Request) -> Option<&str> {
    request.header("authorization")?.strip_prefix("Bearer ")
}

pub fn refusal(status: u16, error: &str, description: &str) -> Reply {
    Reply::new(
        status,
        json!({"error": error, "error_description": description}),
    )
}

fn require(holds: bool, status: u16, error: &str, description: &str) -> Result<(), Reply> {
    if holds {
        Ok(())
    } else {
        Err(refusal(status, error, description))
    }
}

impl World {
    /// What MSAL reads before it asks for a token.
    pub fn openid_configuration(&self, route: &Route) -> Answer {
        require(
            route.parent == self.directory.tenant,
            400,
            "invalid_tenant",
            "AADSTS90002: Tenant not found.",
        )?;
        let tenant = format!("{}/{}", self.endpoints.arm, route.parent);
        Ok(Reply::ok(json!({
            "token_endpoint": format!("{tenant}/oauth2/v2.0/token"),
            "authorization_endpoint": format!("{tenant}/oauth2/v2.0/authorize"),
            "issuer": format!("{tenant}/v2.0"),
        })))
    }

    pub fn grant_token(&mut self, route: &Route, request: &Request) -> Answer {
        let managed = route.parent.is_empty();
        let audience = if managed {
            self.managed_audience(request)?
        } else {
            self.client_audience(route, request)?
        };
        let known = AUDIENCES
            .into_iter()
            .chain([self.endpoints.arm.as_str()])
            .any(|known| known == audience.trim_end_matches('/'));
        require(
            known,
            400,
            "invalid_resource",
            "AADSTS500011: The resource principal was not found in the tenant.",
        )?;
        let lifetime = self.timings.token_lifetime;
        let (token, seconds) = (
            self.directory.issue(self.now + lifetime),
            lifetime.as_secs(),
        );
        Ok(Reply::ok(if managed {
            json!({
                "token_type": "Bearer", "access_token": token, "resource": audience,
                "expires_in": seconds.to_string(), "expires_on": (self.time() + lifetime).as_second().to_string(),
            })
        } else {
            json!({"token_type": "Bearer", "access_token": token, "expires_in": seconds, "ext_expires_in": seconds})
        }))
    }

    fn managed_audience(&self, request: &Request) -> Result<String, Reply> {
        require(
            request.header("metadata") == Some("true"),
            400,
            "invalid_request",
            "Required metadata header not specified",
        )?;
        require(
            !request.api_version().is_empty(),
            400,
            "invalid_request",
            "api-version is missing",
        )?;
        require(
            request
                .param("client_id")
                .is_none_or(|id| id == self.directory.client),
            400,
            "invalid_request",
            "Identity not found",
        )?;
        Ok(request.param("resource").unwrap_or_default().to_owned())
    }

    fn client_audience(&self, route: &Route, request: &Request) -> Result<String, Reply> {
        let form: HashMap<_, _> = url::form_urlencoded::parse(&request.body).collect();
        let field = |name: &str| form.get(name).map_or("", |value| value.trim());
        let directory = &self.directory;
        require(
            route.parent == directory.tenant,
            400,
            "invalid_request",
            "AADSTS90002: Tenant not found.",
        )?;
        require(
            field("grant_type") == "client_credentials",
            400,
            "unsupported_grant_type",
            "AADSTS70003: Unsupported grant type.",
        )?;
        require(
            field("client_id") == directory.client,
            400,
            "unauthorized_client",
            "AADSTS700016: Application not found.",
        )?;
        let asserted = field("client_assertion_type")
            == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
            && field("client_assertion") == directory.assertion;
        require(
            asserted || field("client_secret") == directory.secret,
            401,
            "invalid_client",
            "AADSTS7000215: Invalid client credential.",
        )?;
        let scopes = field("scope").split(' ');
        let scope = scopes
            .filter(|it| !OPENID_SCOPES.contains(it))
            .exactly_one();
        let scope = scope.ok().and_then(|it| it.strip_suffix("/.default"));
        scope.map(str::to_owned).ok_or_else(|| {
            refusal(
                400,
                "invalid_scope",
                "AADSTS1002012: There must be one scope, which ends in /.default.",
            )
        })
    }
}
