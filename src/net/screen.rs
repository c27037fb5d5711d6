//! Keeps other instances' announcements and questions out of an instance's namespace, unless they concern it.
//!
//! Every active instance broadcasts each second, and a Linux bridge copies that to all its ports. Dropping a copy on the
//! host's end of the port costs less than half of delivering it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;

use super::frames::{ADVERTISEMENT, SOLICITATION};
use super::layout::{INSTANCE_MAC_START, link_local, outer_name};
use super::netlink::{Netlink, push_attribute, tolerate};
use super::probe::{ARP_SENDER, ARP_TARGET, END_OF_TARGET, ETHER_TYPE, ICMP_TYPE, SOURCE, end_of};
use crate::model::{Address, Model, Plug};

/// A filter's size is limited.
const MOST_ADDRESSES: usize = 256;

/// A `tc` filter on the host's end of the VIPs' port.
#[derive(Clone, PartialEq, Eq)]
pub struct Screen {
    device: String,
    /// `None` takes the filter away.
    concerns: Option<Concerns>,
}

#[derive(Clone, PartialEq, Eq)]
struct Concerns {
    /// It must hear who asks for these.
    own: BTreeSet<IpAddr>,
    /// It must hear who claims these: its own, and those of its routers and members.
    followed: BTreeSet<IpAddr>,
}

impl Screen {
    /// `None` unless the agent has put the port on a Linux bridge.
    pub fn of(model: &Model) -> Option<Self> {
        let (port, lb) = (&model.instance.vip_port, &model.load_balancer);
        let Plug::LinuxBridge { bridge: Some(_) } = port.plug else { return None };
        let addresses = || port.addresses.iter().chain(&lb.vips);
        let own: BTreeSet<_> = addresses().map(|it| it.cidr.ip()).chain([link_local(port.mac).into()]).collect();
        let members = lb.members().flat_map(|member| [member.address, member.monitor_endpoint().ip()]);
        let near = members.filter(|ip| addresses().any(|it| it.cidr.contains(*ip)));
        let followed: BTreeSet<_> = near.chain(addresses().flat_map(Address::routers)).chain(own.clone()).collect();
        let is_worthwhile = model.has_peers() && followed.len() <= MOST_ADDRESSES;
        Some(Self { device: outer_name(port), concerns: is_worthwhile.then_some(Concerns { own, followed }) })
    }

    /// It blocks.
    pub fn apply(&self) -> Result<()> {
        // From linux/pkt_sched.h and linux/pkt_cls.h.
        const CLSACT: u32 = 0xffff_fff1;
        const EGRESS: u32 = 0xffff_fff3;
        const BPF_OPS_LEN: u16 = 4;
        const BPF_OPS: u16 = 5;
        const BPF_FLAGS: u16 = 8;
        const ACT_DIRECT: u32 = 1;
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let index = rustix::net::netdevice::name_to_index(&netlink, &self.device)?;
        // A `struct tcmsg`, and what kind of thing it is about.
        let message = |handle: u32, parent: u32, info: u32, kind: &[u8]| {
            let mut message = [0, index, handle, parent, info].map(u32::to_ne_bytes).concat();
            push_attribute(&mut message, libc::TCA_KIND, kind);
            message
        };
        let hook = message(CLSACT & 0xffff_0000, CLSACT, 0, b"clsact\0");
        let Some(concerns) = &self.concerns else {
            return Ok(tolerate(&[Errno::ENOENT, Errno::EINVAL], netlink.change(libc::RTM_DELQDISC, 0, &hook))?);
        };
        tolerate(&[Errno::EEXIST], netlink.change(libc::RTM_NEWQDISC, NLM_F_CREATE, &hook)).context("no clsact")?;

        let (program, mut options) = (program(concerns), Vec::new());
        push_attribute(&mut options, BPF_OPS_LEN, &(program.len() as u16).to_ne_bytes());
        push_attribute(&mut options, BPF_OPS, &program.concat());
        push_attribute(&mut options, BPF_FLAGS, &ACT_DIRECT.to_ne_bytes());
        let mut filter = message(1, EGRESS, 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be()), b"bpf\0");
        push_attribute(&mut filter, libc::TCA_OPTIONS, &options);
        netlink.change(libc::RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_REPLACE, &filter).context("no cls_bpf")
    }
}

/// Classic BPF. It drops a broadcast from an instance's MAC if that is ARP or neighbour discovery about something else.
fn program(Concerns { own, followed }: &Concerns) -> Vec<Vec<u8>> {
    let word = |code: u32, operand: u32, skip_if_so: u8, skip_if_not: u8| {
        [&(code as u16).to_ne_bytes()[..], &[skip_if_so, skip_if_not], &operand.to_ne_bytes()].concat()
    };
    let load = |size, offset| word(BPF_LD | size | BPF_ABS, offset, 0, 0);
    let equals = |value: u32, skip_if_so, skip_if_not| word(BPF_JMP | BPF_JEQ, value, skip_if_so, skip_if_not);
    let [pass, drop] = [u32::MAX, 2].map(|action| move || word(BPF_RET, action, 0, 0));
    let pass_if_among = |addresses: &BTreeSet<IpAddr>, is_ipv6, offset| -> Vec<_> {
        let ends = addresses.iter().filter(|ip| ip.is_ipv6() == is_ipv6).map(|ip| end_of(*ip));
        [load(BPF_W, offset)].into_iter().chain(ends.flat_map(|end| [equals(end, 0, 1), pass()])).collect()
    };
    // What follows `checks` runs only if the value that was last loaded is another.
    let case = |value: u32, checks: Vec<Vec<u8>>| {
        let skip = word(BPF_JMP | BPF_JA, checks.len() as u32 + 1, 0, 0);
        [vec![equals(value, 1, 0), skip], checks, vec![drop()]].concat()
    };
    let of_arp = [pass_if_among(followed, false, ARP_SENDER), pass_if_among(own, false, ARP_TARGET)].concat();
    [
        vec![load(BPF_B, 0), word(BPF_JMP | BPF_JSET, 1, 1, 0), pass()],
        vec![load(BPF_H, SOURCE), equals(u16::from_be_bytes(INSTANCE_MAC_START).into(), 1, 0), pass()],
        vec![load(BPF_H, ETHER_TYPE)],
        case(libc::ETH_P_ARP as u32, of_arp),
        vec![equals(libc::ETH_P_IPV6 as u32, 1, 0), pass(), load(BPF_B, ICMP_TYPE)],
        case(SOLICITATION.into(), pass_if_among(own, true, END_OF_TARGET)),
        case(ADVERTISEMENT.into(), pass_if_among(followed, true, END_OF_TARGET)),
        vec![pass()],
    ]
    .concat()
}
