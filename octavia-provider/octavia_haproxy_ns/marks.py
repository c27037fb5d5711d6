"""How the provider's ports are known in Neutron."""

from . import Json

# Distributed routers serve only ports whose owner starts with "compute:".
VIP_OWNER = "compute:haproxy_ns"
# A VIP port that the user made. It is given back, not deleted.
LENT_OWNER = "compute:haproxy_ns_lent"
# A port of the service's with no address, whose note says what a lent port was like.
LOAN_OWNER = "compute:haproxy_ns_loan"
# An instance's port on the VIP's network, and those on members' subnets.
BASE_OWNER = "compute:haproxy_ns_instance"
MEMBER_OWNER = "compute:haproxy_ns_member"
# Not a bare UUID, or Neutron would tell Nova about the port.
DEVICE = "lb-"
HOST = "binding:host_id"
# Tenants can neither read nor write it, and it changes in the same request as the rest of the port.
PROFILE = "binding:profile"
# Our key in a port's profile, with the `format`, the `load_balancer` and the `deployment`. Under OVN, Neutron empties a
# VIP port's profile once an instance has announced it, so there the note only marks a port that never served.
NOTE = "haproxy_ns"
NOTE_FORMAT = 2
# A failover request changes nothing in Octavia's database, so it is a tag on the base ports.
MOVE_TAG = "haproxy_ns:move"


def new_note(id: str, deployment: str) -> Json:
    return {"format": NOTE_FORMAT, "load_balancer": id, "deployment": deployment}


def profile(port: Json) -> Json:
    return port.get(PROFILE) or {}


def note(port: Json) -> Json:
    return dict(profile(port).get(NOTE, {}))


def is_bound(port: Json) -> bool:
    return bool(port[HOST]) and port["binding:vif_type"] not in ("unbound", "binding_failed")


def is_hybrid(port: Json) -> bool:
    """That firewall works on a Linux bridge in front of the switch, which hosts do not build."""
    return bool((port["binding:vif_details"] or {}).get("ovs_hybrid_plug"))
