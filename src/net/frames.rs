//! The Ethernet frames that tell neighbours where an address is, and that ask whether it is taken. Pure.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::model::Mac;

/// As much of a frame as `claim` reads, and some to spare.
pub const LONGEST_CLAIM: usize = 128;
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
const IPV4_ON_ETHERNET: [u8; 6] = [0, 1, 0x08, 0x00, 6, 4];
pub const ICMPV6: u8 = 58;
pub const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;
const HOP_LIMIT: u8 = 255;

/// A request for our own address, as in RFC 5227, or an advertisement to all nodes that overrides what they have
/// cached, as in RFC 4861.
pub fn announcement(mac: Mac, address: IpAddr) -> Vec<u8> {
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    const OVERRIDE: u8 = 0x20;
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
    match address {
        IpAddr::V4(address) => arp_request(mac, address, address),
        IpAddr::V6(address) => {
            let start = [ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
            multicast(mac, address, ALL_NODES, [&start[..], &address.octets(), &TARGET_MAC_OPTION, &mac.0].concat())
        }
    }
}

/// A question from no address, as in RFC 5227 and RFC 4862, so that nobody's cache learns anything from it.
pub fn probe(mac: Mac, address: IpAddr) -> Vec<u8> {
    const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    match address {
        IpAddr::V4(address) => arp_request(mac, Ipv4Addr::UNSPECIFIED, address),
        IpAddr::V6(address) => {
            let group = Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | (address.to_bits() & 0xff_ffff));
            let message = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &address.octets()].concat();
            multicast(mac, Ipv6Addr::UNSPECIFIED, group, message)
        }
    }
}

/// An address that a frame's sender has, or is itself probing for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub is_probe: bool,
    pub address: IpAddr,
    pub mac: Mac,
}

pub fn claim(frame: &[u8]) -> Option<Claim> {
    fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
        frame.get(offset..)?.first_chunk().copied()
    }
    match at(frame, 12)? {
        ARP if at(frame, 14)? == IPV4_ON_ETHERNET => {
            let (sender, target) = (at::<4>(frame, 28)?, at(frame, 38)?);
            let is_probe = sender == [0; 4];
            Some(Claim { is_probe, address: if is_probe { target } else { sender }.into(), mac: Mac(at(frame, 22)?) })
        }
        IPV6 if at(frame, 20)? == [ICMPV6, HOP_LIMIT] => {
            let ([kind], is_from_nowhere) = (at(frame, 54)?, at(frame, 22)? == [0; 16]);
            let is_probe = kind == SOLICITATION && is_from_nowhere;
            let claim = Claim { is_probe, address: at::<16>(frame, 62)?.into(), mac: Mac(at(frame, 6)?) };
            (is_probe || kind == ADVERTISEMENT).then_some(claim)
        }
        _ => None,
    }
}

fn arp_request(Mac(mac): Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    const REQUEST: [u8; 2] = [0, 1];
    [&[0xff; 6][..], &mac, &ARP, &IPV4_ON_ETHERNET, &REQUEST, &mac, &sender.octets(), &[0; 6], &target.octets()]
        .concat()
}

/// Fills in the checksum of an ICMPv6 message.
fn multicast(Mac(mac): Mac, source: Ipv6Addr, group: Ipv6Addr, mut message: Vec<u8>) -> Vec<u8> {
    let (source, group, length) = (source.octets(), group.octets(), message.len() as u8);
    let checksum = internet_checksum(&[&source[..], &group, &[0, length, 0, ICMPV6], &message].concat());
    message[2..4].copy_from_slice(&checksum);
    let header = [0x60, 0, 0, 0, 0, length, ICMPV6, HOP_LIMIT];
    [&[0x33, 0x33][..], &group[12..], &mac, &IPV6, &header, &source, &group, &message].concat()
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
        fn announcements_and_probes_are_claims_but_no_part_of_one_is(mac: [u8; 6], address: IpAddr) {
            prop_assume!(!address.is_unspecified());
            for (frame, is_probe) in [(announcement(Mac(mac), address), false), (probe(Mac(mac), address), true)] {
                prop_assert_eq!(claim(&frame), Some(Claim { is_probe, address, mac: Mac(mac) }));
                prop_assert!((0..frame.len().min(78)).all(|length| claim(&frame[..length]).is_none()));
            }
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
