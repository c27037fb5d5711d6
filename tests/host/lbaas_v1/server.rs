//! A stand-in for neutron-server's LBaaS v1 plugin. Each object and message is a captured one with fields changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::captures::{assert_like_the_python_agents, captured, patched};
use crate::support::{Plugin, seal, wait_for_eq};

const LISTED: [&str; 3] = ["ACTIVE", "PENDING_CREATE", "PENDING_UPDATE"];

#[derive(Default)]
pub struct Database {
    /// Each kind's rows by id. A monitor's row has its association with its one pool.
    rows: BTreeMap<&'static str, BTreeMap<String, Value>>,
    /// By VIP.
    pub ports: BTreeMap<String, Value>,
    /// By pool, like the next two.
    pub hosts: BTreeMap<String, String>,
    pub drivers: BTreeMap<String, String>,
    pub stats: BTreeMap<String, Value>,
}

impl Database {
    fn of_pool(&self, kind: &str, pool: &str) -> Vec<&Value> {
        self.rows.get(kind).into_iter().flat_map(BTreeMap::values).filter(|row| pool_of(row) == pool).collect()
    }

    fn row(&mut self, kind: &str, id: &str) -> Option<&mut Value> {
        self.rows.get_mut(kind)?.get_mut(id)
    }

    fn status(&mut self, kind: &str, id: &str) -> Option<&mut Value> {
        let row = self.row(kind, id)?;
        Some(if kind == "health_monitor" { &mut row["pools"][0]["status"] } else { &mut row["status"] })
    }

    fn set_status(&mut self, kind: &str, id: &str, status: &Value) {
        if let Some(stored) = self.status(kind, id) {
            *stored = status.clone();
        }
    }

    fn logical_device(&self, id: &str) -> Option<Value> {
        let pool = self.of_pool("pool", id).pop()?.clone();
        let (members, monitors, vip) =
            (self.of_pool("member", id), self.of_pool("health_monitor", id), self.of_pool("vip", id).pop());
        let ids = |rows: &[&Value]| Vec::from_iter(rows.iter().map(|row| row["id"].clone()));
        let association = |it: &&Value| json!({"monitor_id": it["id"], "status": it["pools"][0]["status"], "status_description": null});
        let children = json!({
            "members": ids(&members),
            "health_monitors": ids(&monitors),
            "health_monitors_status": Vec::from_iter(monitors.iter().map(association)),
            "vip_id": vip.map(|vip| &vip["id"]),
        });
        let is_shown = |status: &Value| LISTED.contains(&text(status)) || status == "INACTIVE";
        let mut device = json!({
            "driver": self.drivers.get(id).map_or("haproxy_ns", String::as_str),
            "pool": patched(pool, children),
            "members": Vec::from_iter(members.into_iter().filter(|it| is_shown(&it["status"]))),
            "healthmonitors": Vec::from_iter(monitors.into_iter().filter(|it| is_shown(&it["pools"][0]["status"]))),
        });
        if let Some(vip) = vip {
            device["vip"] = patched(vip.clone(), json!({"port": self.ports[text(&vip["id"])]}));
        }
        Some(device)
    }

    fn answer(&mut self, call: &Value) -> Value {
        let (arguments, mut result) = (&call["args"], Value::Null);
        match text(&call["method"]) {
            "get_ready_devices" => {
                let is_ready = |it: &&Value| it["admin_state_up"] == true && LISTED.contains(&text(&it["status"]));
                let here = self.hosts.iter().filter(|(_, host)| arguments["host"] == **host);
                let pools = here.flat_map(|(id, _)| self.of_pool("pool", id));
                result = pools.filter(is_ready).map(|pool| pool["id"].clone()).collect();
            }
            "get_logical_device" => match self.logical_device(text(&arguments["pool_id"])) {
                Some(device) => result = device,
                None => return captured("call-get_logical_device-deleted")[1]["message"].take(),
            },
            "update_status" => {
                let id = arguments["obj_id"].get("monitor_id").unwrap_or(&arguments["obj_id"]);
                self.set_status(text(&arguments["obj_type"]), text(id), &arguments["status"]);
            }
            "update_pool_stats" => {
                for (id, health) in arguments["stats"]["members"].as_object().unwrap() {
                    self.set_status("member", id, &health["status"]);
                }
                self.stats.insert(text(&arguments["pool_id"]).to_owned(), arguments["stats"].clone());
            }
            "plug_vip_port" => {
                for port in self.ports.values_mut().filter(|port| port["id"] == arguments["port_id"]) {
                    *port = patched(port.take(), json!({"admin_state_up": true, "binding:host_id": arguments["host"]}));
                }
            }
            _ => {}
        }
        patched(captured("call-plug_vip_port")[1]["message"].take(), json!({"result": result}))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn pool_of(row: &Value) -> &str {
    text(row.get("pool_id").or(row.pointer("/pools/0/pool_id")).unwrap_or(&row["id"]))
}

#[derive(Default)]
pub struct Server {
    pub database: Arc<Mutex<Database>>,
    pub loses_casts: bool,
    plugin: Option<Plugin>,
}

impl Server {
    pub fn start(&mut self) {
        let database = self.database.clone();
        self.plugin = Some(Plugin::of_v1(move |call| database.lock().answer(call)));
    }

    /// Its queue stays, so calls wait and get no answer.
    pub fn stop(&mut self) {
        self.calls().iter().for_each(assert_like_the_python_agents);
        self.plugin.take().unwrap().stop();
    }

    /// Since it last started.
    pub fn calls(&self) -> Vec<Value> {
        self.plugin.as_ref().unwrap().calls()
    }

    /// `kind` is as in `update_status`. A pool is scheduled to the host `lab` unless `hosts` has it already.
    pub fn create(&self, kind: &'static str, id: &str, pool: &str, fields: Value) {
        let mut database = self.database.lock();
        let mut row = captured(&format!("cast-{}", method("create", kind)))[0]["message"]["args"][kind].take();
        row = patched(row, patched(json!({"id": id}), fields));
        match kind {
            "pool" => _ = database.hosts.entry(id.to_owned()).or_insert("lab".to_owned()),
            "health_monitor" => row["pools"][0]["pool_id"] = pool.into(),
            _ => row["pool_id"] = pool.into(),
        }
        if kind == "vip" {
            let mut port = captured("call-get_logical_device")[1]["message"]["result"]["vip"]["port"].take();
            let last: u8 = text(&row["address"]).rsplit('.').next().unwrap().parse().unwrap();
            port["fixed_ips"][0]["ip_address"] = row["address"].clone();
            row["port_id"] = port_id(last).into();
            let unbound = json!({"admin_state_up": false, "binding:host_id": ""});
            let own = json!({"id": row["port_id"], "mac_address": format!("fa:16:3e:00:00:{last:02x}")});
            database.ports.insert(id.to_owned(), patched(patched(port, unbound), own));
        }
        database.rows.entry(kind).or_default().insert(id.to_owned(), row.clone());
        drop(database);
        self.cast_about("create", kind, &row, None);
    }

    pub fn update(&self, kind: &str, id: &str, fields: Value) {
        let mut database = self.database.lock();
        let row = database.row(kind, id).unwrap();
        let old = row.clone();
        // A monitor is shared, and its update leaves the association's status as it is.
        let pending = if kind == "health_monitor" { json!({}) } else { json!({"status": "PENDING_UPDATE"}) };
        *row = patched(patched(row.take(), pending), fields);
        let new = row.clone();
        drop(database);
        if kind == "member" && pool_of(&old) != pool_of(&new) {
            self.cast_about("delete", kind, &old, None);
            self.cast_about("create", kind, &new, None);
        } else {
            self.cast_about("update", kind, &new, Some(&old));
        }
    }

    pub fn delete(&self, kind: &str, id: &str) {
        let row = self.database.lock().rows.get_mut(kind).unwrap().remove(id).unwrap();
        self.cast_about("delete", kind, &row, None);
    }

    fn cast_about(&self, verb: &str, kind: &str, row: &Value, old: Option<&Value>) {
        let mut arguments = json!({kind: row});
        old.inspect(|old| arguments[format!("old_{kind}")] = (*old).clone());
        if kind == "health_monitor" {
            arguments["pool_id"] = pool_of(row).into();
        }
        let host = self.database.lock().hosts[pool_of(row)].clone();
        self.cast(&host, &method(verb, kind), arguments);
    }

    pub fn cast(&self, host: &str, method: &str, arguments: Value) {
        let mut capture = captured(&format!("cast-{method}"))[0].take();
        let message = &mut capture["message"];
        assert!(arguments.as_object().unwrap().keys().all(|name| message["args"].get(name).is_some()), "{method}");
        message["args"] = patched(message["args"].take(), arguments);
        if let Some(plugin) = self.plugin.as_ref().filter(|_| !self.loses_casts) {
            let queue = text(&capture["routing_key"]).replace(".lab", &format!(".{host}"));
            plugin.publish(text(&capture["exchange"]), &queue, &seal(&capture["message"]));
        }
    }

    pub fn status(&self, kind: &str, id: &str) -> Value {
        self.database.lock().status(kind, id).unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for(&self, kind: &str, id: &str, status: &str) {
        wait_for_eq(&format!("the {kind} {id}"), || self.status(kind, id), status);
    }
}

fn method(verb: &str, kind: &str) -> String {
    format!("{verb}_{}{kind}", if kind == "health_monitor" { "pool_" } else { "" })
}

/// Of the VIP 192.0.2.`last`.
pub fn port_id(last: u8) -> String {
    format!("{last:08}-7f4b-49dc-af22-efbb35b2dca1")
}

#[test]
fn the_stand_in_answers_as_the_real_server_did() {
    let (server, reply) = (Server::default(), |name| captured(name)[1]["message"]["result"].take());
    let device = reply("call-get_logical_device");
    let [pool, vip, member, monitor] =
        ["/pool/id", "/vip/id", "/members/0/id", "/healthmonitors/0/id"].map(|at| text(device.pointer(at).unwrap()));
    let answer = |name: &str| server.database.lock().answer(&captured(name)[0]["message"]);
    assert_eq!(answer("call-get_ready_devices")["result"], reply("call-get_ready_devices"));
    assert!(text(&answer("call-get_logical_device")["failure"]).contains("NoResultFound"));

    server.create("pool", pool, pool, json!({}));
    answer("call-update_status-pool");
    assert_eq!(answer("call-get_logical_device")["result"], reply("call-get_logical_device-no-vip"));
    for (kind, id) in [("vip", vip), ("member", member), ("health_monitor", monitor)] {
        server.create(kind, id, pool, json!({}));
        answer(&format!("call-update_status-{kind}"));
    }
    let mut database = server.database.lock();
    database.row("vip", vip).unwrap()["port_id"] = device["vip"]["port_id"].clone();
    for field in ["id", "mac_address"] {
        database.ports.get_mut(vip).unwrap()[field] = device["vip"]["port"][field].clone();
    }
    drop(database);
    answer("call-plug_vip_port");
    assert_eq!(answer("call-get_logical_device")["result"], device);
}
