"""An Octavia provider whose load balancers run in network namespaces under lbaas-agent.

`driver` runs in octavia-api and only judges requests. `agent` runs in octavia-driver-agent and does the work: whatever
Octavia's database shows as PENDING, and whatever a host reports, becomes a step of `reconciler`. The provider has no
store: the database says what is wanted, and the bindings of the instances' ports in Neutron say where it runs.
"""

from typing import Any

PROVIDER = "haproxy_ns"
# Octavia knows that one under three names.
AMPHORA_PROVIDERS = ("amphora", "amphorav2", "octavia")

Json = dict[str, Any]
