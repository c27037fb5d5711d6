use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::*;
use crate::certs::pki::Pki;

fn store(settings: &str) -> Store {
    Store::new(&Settings::parse(settings).unwrap())
}

fn refusal(result: Result<Identity, FetchError>) -> BadCertificate {
    match result {
        Err(FetchError::Bad(cause)) => cause,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

fn outage(result: Result<Identity, FetchError>) -> String {
    match result {
        Err(error @ FetchError::Unreachable(_)) => error.to_string(),
        other => panic!("expected an outage, got {other:?}"),
    }
}

fn pki_with_encrypted_key() -> Pki {
    let pki = Pki::new();
    pki.issue("shop");
    fs::write(pki.path("shop.key"), pki.openssl("pkey -in shop.pem -aes256 -passout pass:sesame")).unwrap();
    fs::write(pki.path("shop.pass"), "sesame").unwrap();
    fs::copy(pki.path("ca.crt"), pki.path("shop.int")).unwrap();
    pki
}

#[tokio::test]
async fn the_local_store_reads_four_files_under_a_plain_name() {
    let pki = pki_with_encrypted_key();
    let at = |path| {
        store(&format!("[certificates]\ncert_manager_type = local\nstorage_path = {}", pki.path(path).display()))
    };
    assert_eq!(at("").fetch("shop").await.unwrap().chain_pem.as_bytes(), pki.read("shop.crt ca.crt"));
    assert_eq!(refusal(at("").fetch("other").await), BadCertificate::NotInStore);
    assert!(outage(at("unmounted").fetch("shop").await).contains("unmounted"));

    fs::write(pki.path("shop.int"), pki.openssl("x509 -in ca.crt -outform der")).unwrap();
    assert_eq!(at("").fetch("shop").await.unwrap().chain_pem.as_bytes(), pki.read("shop.crt ca.crt"));
    fs::write(pki.path("shop.int"), "<html>").unwrap();
    assert!(at("").fetch("shop").await.unwrap_err().to_string().starts_with("intermediates: it is not PEM"));

    fs::create_dir(pki.path("inner")).unwrap();
    for reference in ["../shop", pki.path("shop").to_str().unwrap(), "", "..", "a\0"] {
        assert_eq!(refusal(at("inner").fetch(reference).await), BadCertificate::Reference("a plain file name"));
    }
}

/// Keystone and Barbican on one port, with the faults that real ones cannot show on demand.
#[derive(Default)]
struct Cloud {
    url: String,
    logins: u32,
    valid_token: Option<String>,
    barbican_fails_with: Option<StatusCode>,
    documents: BTreeMap<String, Vec<u8>>,
}

async fn answer(State(cloud): State<Arc<Mutex<Cloud>>>, uri: Uri, headers: HeaderMap, body: String) -> Response {
    let mut cloud = cloud.lock();
    if let Some(path) = uri.path().strip_prefix("/keys/v1/") {
        let authorised = cloud.valid_token.as_ref().is_some_and(|token| headers["X-Auth-Token"] == token);
        return match (authorised, cloud.barbican_fails_with, cloud.documents.get(path)) {
            (false, ..) => StatusCode::UNAUTHORIZED.into_response(),
            (_, Some(status), _) => status.into_response(),
            (.., None) => StatusCode::NOT_FOUND.into_response(),
            (.., Some(document)) => document.clone().into_response(),
        };
    }
    let request: Value = serde_json::from_str(&body).unwrap();
    let password = match uri.path() {
        "/v3/auth/tokens" => &request["auth"]["identity"]["password"]["user"]["password"],
        "/v2.0/tokens" => &request["auth"]["passwordCredentials"]["password"],
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    if password != "hunter2" {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    cloud.logins += 1;
    let token = format!("token-{}", cloud.logins);
    cloud.valid_token = Some(token.clone());
    let endpoint = |region, interface, path| {
        let url = format!("{}/{path}", cloud.url);
        json!({"region": region, "interface": interface, "url": url, "publicURL": url})
    };
    let endpoints = [endpoint("Far", "public", "wrong"), endpoint("RegionOne", "public", "keys/")];
    let catalog = json!([{"type": "key-manager", "endpoints": endpoints}]);
    let body = json!({"token": {"catalog": catalog}, "access": {"token": {"id": token}, "serviceCatalog": catalog}});
    ([("X-Subject-Token", token)], body.to_string()).into_response()
}

fn uuid(number: usize) -> String {
    uuid::Uuid::from_u128(number as u128).to_string()
}

#[tokio::test]
async fn barbican_is_asked_only_at_the_catalogs_endpoint_and_an_outage_is_no_refusal() {
    let pki = pki_with_encrypted_key();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let mut cloud = Cloud { url: url.clone(), ..Cloud::default() };
    let parts =
        [("certificate", "crt"), ("private_key", "key"), ("intermediates", "int"), ("private_key_passphrase", "pass")];
    let mut references = Vec::new();
    for (number, (name, extension)) in parts.into_iter().enumerate() {
        cloud.documents.insert(format!("secrets/{}/payload", uuid(number)), pki.read(&format!("shop.{extension}")));
        references.push(json!({"name": name, "secret_ref": format!("{url}/elsewhere/{}", uuid(number))}));
    }
    for number in [10, 11, 12] {
        cloud
            .documents
            .insert(format!("containers/{}", uuid(number)), json!({"secret_refs": references}).to_string().into());
    }
    let cloud = Arc::new(Mutex::new(cloud));
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer).with_state(cloud.clone())).into_future());
    let with = |options: &str| store(&format!("[service_auth]\nauth_url = {url}\nadmin_password = hunter2\n{options}"));
    let reference = |number| format!("{url}/elsewhere/v1/containers/{}", uuid(number));

    let barbican = with("");
    let shop = barbican.fetch(&reference(10)).await.unwrap();
    assert_eq!(shop.chain_pem.as_bytes(), pki.read("shop.crt ca.crt"));
    assert_eq!(refusal(barbican.fetch(&reference(99)).await), BadCertificate::NotInStore);
    assert_eq!(refusal(barbican.fetch("../secrets").await), BadCertificate::Reference("a URL that ends in a UUID"));
    assert_eq!(cloud.lock().logins, 1);

    cloud.lock().valid_token = None;
    assert_eq!(barbican.fetch(&uuid(11)).await.unwrap(), shop);
    assert_eq!(cloud.lock().logins, 2);

    cloud.lock().barbican_fails_with = Some(StatusCode::FORBIDDEN);
    assert_eq!(refusal(barbican.fetch(&reference(12)).await), BadCertificate::Forbidden);
    cloud.lock().barbican_fails_with = Some(StatusCode::SERVICE_UNAVAILABLE);
    assert!(outage(barbican.fetch(&reference(12)).await).contains("Barbican answered 503"));
    assert_eq!(barbican.fetch(&reference(10)).await.unwrap(), shop, "fetched before the outage");

    cloud.lock().barbican_fails_with = None;
    assert_eq!(with("auth_version = 2").fetch(&reference(12)).await.unwrap(), shop);
    let message = outage(with("admin_password = wrong-word").fetch(&reference(12)).await);
    assert!(message.contains("Keystone answered 401") && !message.contains("wrong-word"), "{message}");
    assert!(outage(with("endpoint_type = admin").fetch(&reference(12)).await).contains("no admin key-manager"));
    assert!(outage(store("").fetch(&reference(12)).await).contains("auth_url is not set"));
}

#[tokio::test]
async fn keystone_is_verified_and_shown_a_certificate_as_the_settings_say() {
    let pki = Pki::new();
    pki.issue("agent");
    pki.create("keystone", "-CA ca.crt -CAkey ca.key -subj /CN=keystone -addext subjectAltName=IP:127.0.0.1");
    pki.openssl("ec -in agent.key -out sec1.key");
    pki.openssl("pkey -in agent.key -aes256 -passout pass:sesame -out sealed.key");
    let config = "global\nmaxconn 20\nfrontend keystone\nmode http\ntimeout client 60s\n\
                  bind fd@0 ssl crt keystone.pem verify required ca-file ca.crt\nhttp-request return status 418\n";
    fs::write(pki.path("keystone.cfg"), config).unwrap();
    let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", socket.local_addr().unwrap());
    let mut server = tokio::process::Command::new("haproxy");
    server.args(["-db", "-f", "keystone.cfg"]).current_dir(pki.path("")).stdin(std::os::fd::OwnedFd::from(socket));
    let _server = server.kill_on_drop(true).spawn().unwrap();

    let option = |name, file| format!("{name} = {}\n", pki.path(file).display());
    let (trusting, distrusting) = (option("cafile", "ca.crt"), option("cafile", "agent.crt"));
    let identified = option("certfile", "agent.crt") + &option("keyfile", "agent.key");
    for (options, expected) in [
        (format!("{trusting}{identified}"), "Keystone answered 418"),
        (format!("{distrusting}{identified}insecure = true"), "Keystone answered 418"),
        (format!("{distrusting}{identified}"), "unable to get local issuer certificate"),
        (format!("{trusting}{}", option("certfile", "agent.pem")), "Keystone answered 418"),
        (format!("{trusting}{identified}{}", option("keyfile", "sec1.key")), "Keystone answered 418"),
        (format!("{trusting}{identified}{}", option("keyfile", "sealed.key")), "certfile and keyfile"),
        (trusting, "cannot reach Keystone"),
    ] {
        let store = store(&format!("[service_auth]\nauth_url = {url}\nadmin_password = x\n{options}"));
        let message = outage(store.fetch(&uuid(1)).await);
        assert!(message.contains(expected), "{options}: {message}");
    }
}
