//! An address of a file, in the subnet that the file gives for it.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::source::spec::{Converter, Route};

pub fn within(converter: &mut Converter, at: &Route, address: IpAddr, subnet: IpNetwork) -> Option<IpNetwork> {
    let is_reserved =
        subnet.is_ipv4() && subnet.prefix() < 31 && [subnet.network(), subnet.broadcast()].contains(&address);
    match IpNetwork::new(address, subnet.prefix()) {
        Ok(_) if is_reserved => {
            let cause = format!("{address} is the network or broadcast address of {subnet}");
            converter.refuse(at, cause, "choose another")
        }
        Ok(cidr) if subnet.contains(address) => Some(cidr),
        _ => converter.refuse(at, format!("{address} is not in {subnet}"), "correct it, or the cidr"),
    }
}
