//! A file's `instances` as this host's own addresses and its peers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::format;
use super::subnet::within;
use crate::model::{Address, HostName, MOST_INSTANCES, Peer};
use crate::net::{instance_mac, link_local};
use crate::source::spec::{Converter, Route};

/// Where one instance is.
pub struct Seat {
    pub host: HostName,
    /// The first is the one that its peers know.
    pub beside_vips: Vec<Address>,
    /// In the order of `member_networks`.
    pub on_member_networks: Vec<IpAddr>,
    pub peers: Vec<Peer>,
}

impl Seat {
    fn as_peer(&self, vips: &[Address]) -> Option<Peer> {
        let address = self.beside_vips.first()?.cidr.ip();
        let is_other = |ip: &IpAddr| ip.is_ipv4() != address.is_ipv4();
        let link_local = vips.iter().any(|vip| vip.cidr.is_ipv6()).then(|| link_local(instance_mac(address)));
        let second_address =
            self.beside_vips.iter().map(|own| own.cidr.ip()).chain(link_local.map(IpAddr::from)).find(is_other);
        Some(Peer { host: self.host.clone(), address, second_address, mac: None, is_former: false })
    }
}

pub struct Seats<'a, 'b> {
    pub converter: &'a mut Converter<'b>,
}

impl Seats<'_, '_> {
    /// Every instance is checked, so that all hosts accept or refuse a file alike.
    pub fn of_host(&mut self, host: &str, file: &format::LoadBalancer, vips: &[Address]) -> Option<Seat> {
        let (at, known) = (Route::default().field("instances"), self.converter.problems.len());
        if file.instances.len() > MOST_INSTANCES {
            return self.converter.refuse(&at, format!("there may be at most {MOST_INSTANCES}"), "remove some");
        }
        self.refuse_shared_fields(file);
        self.refuse_repeats(file, vips);
        let seats = file.instances.iter().enumerate().map(|(index, it)| self.seat_of(&at.item(index), it, file, vips));
        let mut seats: Vec<_> = seats.collect::<Vec<_>>().into_iter().collect::<Option<_>>()?;
        let subnets = |seat: &Seat| seat.beside_vips.iter().map(|own| own.cidr.network()).collect::<BTreeSet<_>>();
        if let Some(odd) = seats.iter().position(|seat| subnets(seat) != subnets(&seats[0])) {
            let (cause, remedy) = ("its addresses are in other subnets than the first instance's", "give all the same");
            self.converter.refuse::<()>(&at.item(odd), cause, remedy);
        }
        if self.converter.problems.len() > known {
            return None;
        }
        let own = seats.remove(seats.iter().position(|seat| seat.host.eq_ignore_ascii_case(host)).unwrap_or(0));
        let mut peers: Vec<_> = seats.iter().filter_map(|seat| seat.as_peer(vips)).collect();
        peers.sort_by_key(|peer| peer.address);
        Some(Seat { peers, ..own })
    }

    fn seat_of(
        &mut self,
        at: &Route,
        written: &format::Instance,
        file: &format::LoadBalancer,
        vips: &[Address],
    ) -> Option<Seat> {
        let first = within(self.converter, &at.field("address"), written.address, file.vip_network.cidr.0)?;
        let mut beside_vips = vec![Address { cidr: first, ..vips.first()?.clone() }];
        let mut on_member_networks = vec![None; file.member_networks.len()];
        for (index, &ip) in written.additional_addresses.iter().enumerate() {
            let at = at.field("additional_addresses").item(index);
            let lacks_it =
                |own: &[Address], subnet: IpNetwork| subnet.contains(ip) && own.iter().all(|it| !it.cidr.contains(ip));
            let mut networks = file.member_networks.iter().zip(&mut on_member_networks);
            if let Some((network, own)) = networks.find(|(network, own)| own.is_none() && network.cidr.0.contains(ip)) {
                *own = Some(within(self.converter, &at, ip, network.cidr.0)?.ip());
            } else if let Some(vip) = vips.iter().find(|vip| lacks_it(&beside_vips, vip.cidr)) {
                let subnet = IpNetwork::new(vip.cidr.network(), vip.cidr.prefix()).ok()?;
                beside_vips.push(Address { cidr: within(self.converter, &at, ip, subnet)?, ..vip.clone() });
            } else {
                let cause =
                    format!("{ip} is in no subnet of a member network or an additional VIP that still lacks one");
                return self.converter.refuse(&at, cause, "correct it, or remove it");
            }
        }
        if let Some(bare) = on_member_networks.iter().position(Option::is_none) {
            let cause = format!("it has no address on the member network {}", file.member_networks[bare].cidr.0);
            return self.converter.refuse(at, cause, "add a free one to its additional_addresses");
        }
        beside_vips[1..].sort_by_key(|own| own.cidr);
        let (host, on_member_networks) = (written.host.clone(), on_member_networks.into_iter().flatten().collect());
        Some(Seat { host, beside_vips, on_member_networks, peers: Vec::new() })
    }

    /// Every host would use them.
    fn refuse_shared_fields(&mut self, file: &format::LoadBalancer) {
        let (top, cause) = (Route::default(), "instances cannot share it");
        let of_members =
            file.member_networks.iter().enumerate().map(|(n, it)| (top.field("member_networks").item(n), it));
        for (at, network) in of_members.clone().filter(|(_, network)| network.address.is_some()) {
            let remedy = format!("remove it, and give each one in {} in its additional_addresses", network.cidr.0);
            self.converter.refuse::<()>(&at.field("address"), cause, remedy);
        }
        let all = of_members.chain([(top.field("vip_network"), &file.vip_network)]);
        for (at, _) in all.filter(|(_, network)| network.mac_address.is_some()) {
            self.converter.refuse::<()>(&at.field("mac_address"), cause, "remove it; each derives its own");
        }
    }

    fn refuse_repeats(&mut self, file: &format::LoadBalancer, vips: &[Address]) {
        let hops = |it: &format::Network| {
            Vec::from_iter(it.host_routes.iter().map(|route| route.nexthop).chain(it.gateway_ip))
        };
        let routers: BTreeSet<_> =
            vips.iter().flat_map(Address::routers).chain(file.member_networks.iter().flat_map(hops)).collect();
        let (mut hosts, mut taken) = (BTreeSet::new(), BTreeSet::from_iter(vips.iter().map(|vip| vip.cidr.ip())));
        for (index, instance) in file.instances.iter().enumerate() {
            let at = Route::default().field("instances").item(index);
            if !hosts.insert(instance.host.to_ascii_lowercase()) {
                self.converter.refuse::<()>(&at.field("host"), "another instance is on this host", "give each its own");
            }
            let further = instance.additional_addresses.iter().enumerate();
            let further = further.map(|(index, ip)| (at.field("additional_addresses").item(index), ip));
            for (at, ip) in [(at.field("address"), &instance.address)].into_iter().chain(further) {
                if routers.contains(ip) || !taken.insert(*ip) {
                    let cause = format!("{ip} is already a VIP, a gateway or an instance's address");
                    self.converter.refuse::<()>(&at, cause, "choose a free one");
                }
            }
        }
    }
}
