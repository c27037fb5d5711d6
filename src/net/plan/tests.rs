use proptest::prelude::*;

use super::*;
use crate::model::example::{self, id};
use crate::model::{self, Address, Instance, LoadBalancer, Mac, Model, Port};
use crate::net::observed::ON_SWITCH_ALIAS;

const OUTER: &str = "tap0123456789a";

fn switch_plug(vlan: Vlan, veth: bool) -> Plug {
    Plug::OpenVswitch { bridge: "br-int".parse().unwrap(), vlan, veth }
}

fn web() -> Model {
    example::model(example::web())
}

fn with_plug(plug: Plug) -> Model {
    let mut lb = web();
    lb.instance.vip_port.plug = plug;
    lb
}

fn words(lb: &Model, observed: &Observed) -> Vec<String> {
    plan(&Layout::of(lb), observed).unwrap().iter().map(Step::to_string).collect()
}

fn empty_host() -> Observed {
    let bridge = Link { index: 1, name: "br-lb".into(), kind: "bridge".into(), has_own_mac: true, ..Link::default() };
    Observed {
        outside: vec![bridge],
        inside: vec![Link { name: "lo".into(), ..Link::default() }],
        ..Observed::default()
    }
}

fn built(lb: &Model) -> Observed {
    let mut host = empty_host();
    converge(&mut host, &Layout::of(lb));
    host
}

fn converge(host: &mut Observed, layout: &Layout) {
    for _ in 0..3 {
        plan(layout, host).unwrap().into_iter().for_each(|step| pretend(host, step));
    }
    assert_eq!(plan(layout, host).unwrap(), []);
}

fn named<'a>(links: &'a mut [Link], name: &str) -> &'a mut Link {
    links.iter_mut().find(|link| link.name == name).expect(name)
}

/// Does to the observation what the kernel and the switch would do, and panics where they would refuse. Unlike the real
/// ones, it can be stopped between any two steps, thousands of times.
fn pretend(host: &mut Observed, step: Step) {
    use KernelStep::*;
    let index = host.inside.iter().chain(&host.outside).map(|link| link.index).max().unwrap_or(0) + 1;
    let link = |name: &str, kind: &str| Link { index, name: name.into(), kind: kind.into(), ..Link::default() };
    let connected = |device: &str, cidr: IpNetwork| {
        let metric = if cidr.is_ipv6() { 256 } else { 0 };
        Route { table: 254, destination: subnet(cidr), gateway: None, device: device.into(), metric }
    };
    match step {
        Step::Kernel(RaiseLoopback) => named(&mut host.inside, "lo").is_up = true,
        Step::Kernel(CreateVeth { inner, outer, mark, .. }) => {
            assert!(host.inner(&inner).is_none() && host.outer(&outer).is_none());
            host.inside.push(Link { peer: Some(index), ..link(&inner, "veth") });
            host.outside.push(Link { peer: Some(index), mac: Some(mark), ..link(&outer, "veth") });
        }
        Step::Kernel(MoveInside { name }) => {
            assert!(host.inner(&name).is_none());
            host.inside.push(host.outside.extract_if(.., |link| link.name == name).next().unwrap());
        }
        Step::Kernel(ConfigureInner { name, mac, mtu }) => {
            let link = named(&mut host.inside, &name);
            (link.is_up, link.mac, link.mtu) = (true, Some(mac), mtu);
        }
        Step::Kernel(ConfigureOuter { name, mtu, bridge }) => {
            let link = named(&mut host.outside, &name);
            (link.is_up, link.mtu, link.bridge) = (true, mtu, bridge.map(|(_, index)| index).or(link.bridge));
        }
        Step::Kernel(DeleteInner { name }) => {
            let peer = host.inside.extract_if(.., |link| link.name == name).next().and_then(|link| link.peer);
            host.outside.retain(|link| Some(link.index) != peer);
            host.addresses.retain(|held| held.device != name);
            host.routes.retain(|route| route.device != name);
        }
        Step::Kernel(KeepBridgeMac { name, .. }) => named(&mut host.outside, &name).has_own_mac = true,
        Step::Kernel(KeepBridgeMtu { .. }) => {}
        Step::Kernel(DeleteOuter { name }) => host.outside.retain(|link| link.name != name),
        Step::Kernel(AddAddress { device, cidr }) => {
            assert!(host.inner(&device).is_some() && host.addresses.iter().all(|held| held.cidr != cidr));
            host.routes.insert(connected(&device, cidr));
            host.addresses.push(HeldAddress {
                device,
                cidr,
                is_automatic: false,
                is_deprecated: false,
                is_floating: false,
            });
        }
        Step::Kernel(SetDeprecated { cidr, is_deprecated, .. }) => {
            host.addresses.iter_mut().find(|held| held.cidr == cidr).unwrap().is_deprecated = is_deprecated;
        }
        Step::Kernel(RemoveAddress { device, cidr }) => {
            host.addresses.retain(|held| held.cidr != cidr);
            if host.addresses.iter().all(|held| connected(&held.device, held.cidr) != connected(&device, cidr)) {
                host.routes.remove(&connected(&device, cidr));
            }
        }
        Step::Kernel(AddRoute { route, .. }) => {
            host.routes.retain(|old| (old.table, old.destination) != (route.table, route.destination));
            host.routes.insert(route);
        }
        Step::Kernel(Accept(ip)) => assert!(host.accepted.insert(ip)),
        Step::Kernel(StopAccepting(ip)) => assert!(host.accepted.remove(&ip)),
        Step::Kernel(RemoveRoute(route)) => drop(host.routes.remove(&route)),
        Step::Kernel(AddRule(rule)) => assert!(host.rules.insert(rule)),
        Step::Kernel(RemoveRule(rule)) => assert!(host.rules.remove(&rule)),
        Step::Switch(step) => pretend_on_switch(host, step, link),
    }
}

fn pretend_on_switch(host: &mut Observed, step: SwitchStep, link: impl Fn(&str, &str) -> Link) {
    fn port<'a>(host: &'a mut Observed, name: &str) -> &'a mut SwitchPort {
        host.switch_ports.iter_mut().find(|port| port.name == name).expect(name)
    }
    match step {
        SwitchStep::Add { name, bridge, veth, tag, ids } => {
            assert!(host.switch_port(&name).is_none());
            veth.iter().for_each(|inner| named(&mut host.inside, inner).alias = ON_SWITCH_ALIAS.into());
            let is_internal = veth.is_none();
            host.switch_ports.push(SwitchPort {
                name,
                bridge,
                is_internal,
                tag,
                external_ids: ids,
                ..Default::default()
            });
        }
        SwitchStep::AwaitAttached { name } => {
            port(host, &name).number = Some(1);
            if port(host, &name).is_internal {
                assert!(host.outer(&name).is_none());
                host.outside.push(link(&name, "openvswitch"));
            }
        }
        SwitchStep::Tag { name, tag } => port(host, &name).tag = tag,
        SwitchStep::Label { name, ids } => port(host, &name).external_ids.extend(ids),
        SwitchStep::Remove { name, .. } => {
            host.switch_ports.retain(|port| port.name != name);
            host.outside.retain(|link| link.name != name || link.kind == "veth");
        }
    }
}

/// Without the indexes and the order that history decides.
fn essence(host: &Observed) -> BTreeSet<String> {
    let links = host.inside.iter().chain(&host.outside);
    let links = links.map(|link| format!("{:?}", Link { index: 0, peer: None, ..link.clone() }));
    let addresses = host.addresses.iter().map(|held| format!("{held:?}"));
    let ports = host.switch_ports.iter().map(|port| format!("{port:?}"));
    let routing = host.routes.iter().map(Route::to_string).chain(host.rules.iter().map(|rule| format!("{rule:?}")));
    links.chain(addresses).chain(ports).chain(routing).collect()
}

fn any_port(number: u8) -> impl Strategy<Value = Port> {
    let plugs = [
        web().instance.vip_port.plug,
        switch_plug(Vlan::Untagged, false),
        switch_plug(Vlan::Tag(7), false),
        switch_plug(Vlan::Tag(8), true),
    ];
    let address = move |(host, gateway, has_route): (u8, Option<u8>, bool)| {
        let ip = |host: u8| {
            if host.is_multiple_of(2) { format!("10.{number}.0.{host}") } else { format!("fd0{number}::{host}") }
        };
        let route =
            model::Route { destination: ip(200 + host % 2).parse().unwrap(), nexthop: ip(host + 90).parse().unwrap() };
        Address {
            cidr: format!("{}/{}", ip(host), if host.is_multiple_of(2) { 24 } else { 64 }).parse().unwrap(),
            gateway: gateway.map(|gateway| ip(gateway * 2 + host % 2).parse().unwrap()),
            host_routes: has_route.then_some(route).into_iter().collect(),
        }
    };
    let addresses = prop::collection::btree_map(10..14u8, (prop::option::of(1..3u8), any::<bool>()), 1..4);
    (prop::sample::select(plugs.to_vec()), 0..2u8, prop::option::of(Just(1400)), addresses).prop_map(
        move |(plug, mac, mtu, addresses)| Port {
            id: id(&format!("port{number}")),
            plug,
            mac: Mac([2, 0, 0, 0, number, mac]),
            mtu,
            addresses: addresses.into_iter().map(|(host, (gateway, route))| address((host, gateway, route))).collect(),
        },
    )
}

fn any_model() -> impl Strategy<Value = Model> {
    (any_port(1), prop::option::of(any_port(2))).prop_map(|(mut vip_port, member_port)| Model {
        load_balancer: LoadBalancer { vips: std::mem::take(&mut vip_port.addresses), ..example::web() },
        instance: Instance::alone(vip_port, member_port.into_iter().collect()),
    })
}

/// Half of them keep what they can of an earlier model.
fn any_layout() -> impl Strategy<Value = Layout> {
    (any_model(), prop::option::of(any_model())).prop_map(|(model, earlier)| {
        Layout::keeping(&model, &earlier.as_ref().map(Model::ports_with_vips).unwrap_or_default())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_path_with_any_crashes_ends_as_a_fresh_build_or_as_nothing(
        path in prop::collection::vec((any_layout(), 0..20usize), 1..5),
        last in any_model().prop_map(|model| Layout::of(&model)),
    ) {
        let mut host = empty_host();
        for (layout, steps_before_crash) in path {
            let steps = plan(&layout, &host).unwrap();
            steps.into_iter().take(steps_before_crash).for_each(|step| pretend(&mut host, step));
        }

        let mut deleted = host.clone();
        converge(&mut deleted, &Layout::without(&id("lb"), &[]));
        prop_assert_eq!((deleted.inside.len(), deleted.outside.len(), deleted.switch_ports.len()), (1, 1, 0));

        let mut fresh = empty_host();
        converge(&mut fresh, &last);
        converge(&mut host, &last);
        prop_assert_eq!(essence(&host), essence(&fresh));
    }
}

#[test]
fn neutrons_switch_port_starts_dead_and_then_keeps_the_tag_that_the_l2_agent_gives_it() {
    let lb = with_plug(switch_plug(Vlan::ByL2Agent, false));
    let mut host = built(&lb);
    let port = &mut host.switch_ports[0];
    assert_eq!((port.tag, &*port.external_ids["iface-id"]), (Some(DEAD_VLAN), "0123456789abcdef"));
    port.tag = Some(3);
    assert_eq!(words(&lb, &host), [""; 0]);
}

#[test]
fn the_python_agents_unmarked_ports_are_adopted_and_deleted() {
    for plug in
        [Plug::LinuxBridge { bridge: None }, switch_plug(Vlan::ByL2Agent, false), switch_plug(Vlan::ByL2Agent, true)]
    {
        let lb = with_plug(plug);
        let mut host = built(&lb);
        host.outside.iter_mut().for_each(|link| link.mac = None);
        host.inside.iter_mut().for_each(|link| link.alias.clear());
        host.switch_ports.iter_mut().for_each(|port| port.external_ids.retain(|key, _| key != OWNER_KEY));
        assert_eq!(words(&lb, &host), [""; 0]);

        converge(&mut host, &Layout::without(&lb.load_balancer.id, &[lb.instance.vip_port]));
        assert_eq!((host.inside.len(), host.outside.len(), host.switch_ports.len()), (1, 1, 0));
    }
}

#[test]
fn a_switch_out_of_reach_stops_only_the_steps_that_need_it() {
    let mut lb = with_plug(switch_plug(Vlan::Tag(7), false));
    let failure = Observed { switch_failure: Some("no answer".into()), ..empty_host() };
    assert_eq!(plan(&Layout::of(&lb), &failure).unwrap_err().to_string(), "no answer");

    let host = Observed { switch_ports: Vec::new(), switch_failure: failure.switch_failure, ..built(&lb) };
    lb.load_balancer.vips[0].gateway = "192.0.2.1".parse().ok();
    assert_eq!(words(&lb, &host), [format!("add route 0.0.0.0/0 via 192.0.2.1 dev {OUTER}")]);
}

#[test]
fn host_routes_that_the_kernel_would_refuse_or_that_hide_a_subnet_are_left_out() {
    let mut lb = web();
    let host = built(&lb);
    let route = |to: &str, via: &str| model::Route { destination: to.parse().unwrap(), nexthop: via.parse().unwrap() };
    lb.load_balancer.vips[0].host_routes = vec![
        route("192.0.2.0/24", "192.0.2.1"),
        route("10.0.0.0/8", "192.0.2.255"),
        route("10.1.2.3/8", "192.0.2.2"),
        route("10.0.0.0/8", "192.0.2.3"),
    ];
    assert_eq!(words(&lb, &host), ["add route 10.0.0.0/8 via 192.0.2.2 dev ns-0123456789a"]);
}

#[test]
fn an_instance_has_its_own_address_beside_the_vip_and_with_peers_leaves_the_vip_alone() {
    let mut model = web();
    model.instance.vip_port.addresses = vec![example::address("192.0.2.5/24")];
    let held = |host: &Observed| host.addresses.iter().map(|held| held.cidr.to_string()).collect::<Vec<_>>();
    let (lone, mut host) = (model.ports_held(), built(&model));
    assert_eq!(held(&host), ["192.0.2.5/24", "192.0.2.10/24"]);

    model.instance.peers = vec![example::peer("b", "192.0.2.6")];
    converge(&mut host, &Layout::adding_to(&model, &lone, &lone));
    assert_eq!((held(&host).len(), host.accepted.len()), (2, 1), "the VIP stays while the change may fail");
    converge(&mut host, &Layout::of(&model));
    assert_eq!(held(&host), ["192.0.2.5/24"]);
    let vip = HeldAddress { cidr: "192.0.2.10/32".parse().unwrap(), is_floating: true, ..host.addresses[0].clone() };
    host.addresses.push(vip);
    assert_eq!(words(&model, &host), [""; 0]);
}

#[test]
fn an_earlier_port_keeps_its_subnet_only_while_no_member_of_the_model_is_there() {
    let mut old = web();
    old.load_balancer.vips[0].gateway = "192.0.2.1".parse().ok();
    let mut new = old.clone();
    let addresses = vec![example::address("198.51.100.2/24")];
    let port = Port { id: id("app"), mac: Mac([2, 0, 0, 0, 0, 2]), addresses, ..old.instance.vip_port.clone() };
    old.instance.member_ports = vec![port];
    old.load_balancer.pools[0].members[0].address = [198, 51, 100, 21].into();
    let kept = |new: &Model| {
        let layout = Layout::keeping(new, &old.instance.member_ports);
        (layout.device("ns-app").unwrap().addresses[0].to_string(), crate::net::reroutes_a_member(&old, new))
    };
    assert_eq!(kept(&new), ("198.51.100.2/24".to_owned(), false));
    new.load_balancer.pools = old.load_balancer.pools.clone();
    assert_eq!(kept(&new), ("198.51.100.2/32".to_owned(), true));
}
