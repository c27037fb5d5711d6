"""The listeners that are closed because a tenant's security groups would not protect them."""

from .crew import Instance
from .groups import PEERS_PORT, is_open_to_peers
from .turn import Turn

HYBRID = "uses the iptables_hybrid firewall, which cannot apply security groups to a load balancer"


def closed_listeners(turn: Turn, instance: Instance) -> dict[str, str]:
    """Those to which the tenant's security groups cannot be applied, with the reasons."""
    restriction = turn.crew.reservation.restriction if turn.crew.reservation else None
    if not restriction:
        return {}
    for_all = restriction.fault or (instance.wiring.is_hybrid and f"its host {HYBRID}")
    for_peers = f"TCP port {PEERS_PORT} is open to peers, so security groups cannot restrict it"
    return {
        listener.id: for_all or for_peers
        for listener in turn.tree.kept("listeners")
        if for_all or is_open_to_peers(listener.fields)
    }
