//! The Ethernet frames that tell neighbours where an address is. Pure.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::model::Mac;

pub fn announcement(mac: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => gratuitous_arp(mac, address),
        IpAddr::V6(address) => neighbour_advertisement(mac, address),
    }
}

/// A request for our own address, as in RFC 5227.
fn gratuitous_arp(Mac(mac): Mac, address: Ipv4Addr) -> Vec<u8> {
    const ARP: [u8; 2] = [0x08, 0x06];
    const REQUEST_FOR_IPV4_ON_ETHERNET: [u8; 8] = [0, 1, 0x08, 0x00, 6, 4, 0, 1];
    let address = address.octets();
    [&[0xff; 6][..], &mac, &ARP, &REQUEST_FOR_IPV4_ON_ETHERNET, &mac, &address, &[0; 6], &address].concat()
}

/// An unsolicited advertisement to all nodes that overrides what they have cached, as in RFC 4861.
fn neighbour_advertisement(Mac(mac): Mac, address: Ipv6Addr) -> Vec<u8> {
    const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
    const ALL_NODES: [u8; 16] = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).octets();
    const IPV6: [u8; 2] = [0x86, 0xdd];
    const ICMPV6: u8 = 58;
    const ADVERTISEMENT_WITH_OVERRIDE: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
    const HOP_LIMIT: u8 = 255;

    let address = address.octets();
    let mut message = [&ADVERTISEMENT_WITH_OVERRIDE[..], &address, &TARGET_MAC_OPTION, &mac].concat();
    let length = message.len() as u8;
    let checksum = internet_checksum(&[&address[..], &ALL_NODES, &[0, length, 0, ICMPV6], &message].concat());
    message[2..4].copy_from_slice(&checksum);
    let header = [0x60, 0, 0, 0, 0, length, ICMPV6, HOP_LIMIT];
    [&ALL_NODES_MAC[..], &mac, &IPV6, &header, &address, &ALL_NODES, &message].concat()
}

/// RFC 1071.
fn internet_checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
    let sum = bytes.chunks(2).map(word).fold(0u16, |sum, word| {
        let (sum, carried) = sum.overflowing_add(word);
        sum + u16::from(carried)
    });
    (!sum).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_checksum_matches_the_example_in_rfc_1071() {
        assert_eq!(internet_checksum(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]), (!0xddf2u16).to_be_bytes());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_arp_announcement_names_the_address_as_sender_and_target(mac: [u8; 6], address: [u8; 4]) {
            let frame = announcement(Mac(mac), address.into());
            prop_assert_eq!(frame.len(), 42);
            prop_assert_eq!([&frame[6..12], &frame[22..28]], [mac; 2]);
            prop_assert_eq!([&frame[28..32], &frame[38..42]], [address; 2]);
        }

        #[test]
        fn an_advertisement_passes_a_receivers_checks(mac: [u8; 6], address: [u8; 16]) {
            let frame = announcement(Mac(mac), address.into());
            let (header, message) = frame[14..].split_at(40);
            prop_assert_eq!(usize::from(u16::from_be_bytes([header[4], header[5]])), message.len());
            let length = (message.len() as u32).to_be_bytes();
            let covered = [&header[8..], &length, &[0, 0, 0, header[6]], message].concat();
            prop_assert_eq!(internet_checksum(&covered), [0, 0]);
            prop_assert_eq!((&message[8..24], &message[26..]), (&address[..], &mac[..]));
        }
    }
}
