"""octavia-worker with the real network driver, which the no-op compute driver needs a little help to work with.

That driver answers an attachment with a made-up port. Here it marks the real one as Nova would.
"""

import sys
from types import SimpleNamespace

from octavia.cmd import octavia_worker
from octavia.common import clients
from octavia.compute.drivers.noop_driver import driver


def attach(self, compute_id, network_id=None, ip_address=None, port_id=None):
    neutron = clients.NeutronAuth.get_neutron_client().network
    port = neutron.update_port(port_id, device_id=compute_id, device_owner="compute:nova")
    return SimpleNamespace(net_id=port.network_id, port_id=port.id, fixed_ips=port.fixed_ips)


driver.NoopComputeDriver.attach_network_or_port = attach
sys.exit(octavia_worker.main())
