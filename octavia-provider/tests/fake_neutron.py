"""Neutron's client over a dictionary, for crashes and faults that the real one cannot be made to show."""

import copy
import threading

from octavia_haproxy_ns import neutron
from octavia_haproxy_ns.marks import HOST, PROFILE

CIDRS = {"front": "192.0.2", "back": "203.0.113", "full": "198.51.100"}
LENT = {
    "id": "vip-port",
    "name": "mine",
    "description": "",
    "revision_number": 1,
    "network_id": "front",
    "fixed_ips": [{"subnet_id": "front", "ip_address": "192.0.2.10"}],
    "device_id": "",
    "device_owner": "mine",
    "admin_state_up": True,
    "qos_policy_id": "silver",
    "security_groups": [],
    HOST: "",
    "binding:vif_type": "unbound",
    PROFILE: {"rack": "7"},
}


class Crash(BaseException):
    pass


class Neutron:
    project_id = "service"

    def __init__(self, writes=-1, **vip_port):
        """A write takes effect, and then the caller dies if its time has come."""
        self.objects = {"port": {"vip-port": copy.deepcopy(LENT) | vip_port}, "security_group": {}}
        self.writes, self.policies, self.fault, self.port_quota = writes, ["silver"], None, 500
        self.full, self.unbindable, self.unwired = set(), set(), set()
        self.reads = []
        self._lock = threading.Lock()

    @property
    def vip_port(self):
        return self.objects["port"].get("vip-port")

    def hosts(self):
        return "".join(sorted({port.get(HOST, "") for port in self.objects["port"].values()}))

    def _wrote(self):
        self.writes -= 1
        if self.writes == 0:
            raise Crash

    def show(self, kind, id):
        self.reads.append(kind)
        return copy.deepcopy(self.objects[kind][id]) if kind == "port" else self._network(id)

    def _network(self, id):
        """It is its own subnet."""
        subnet = {"network_id": id, "cidr": f"{CIDRS[id]}.0/24", "gateway_ip": None, "host_routes": []}
        return subnet | {"id": id, "mtu": 1450}

    def find(self, kind, fields=None, **filters):
        self.reads.append(kind)
        if self.fault:
            raise self.fault
        if kind in ("subnet", "network"):
            return [self._network(id) for id in filters["id"]]
        for port in self.objects["port"].values():
            if "status" in port and port[HOST] and port[HOST] not in self.unwired:
                port["status"] = "ACTIVE"
        filters = {key: wanted if isinstance(wanted, list) else [wanted] for key, wanted in filters.items()}
        found = (each for each in self.objects[kind].values() if all(each.get(key) in filters[key] for key in filters))
        return copy.deepcopy(list(found))

    def request(self, method, path, **query):
        if method == "PUT":
            _, id, _, tag = path.split("/")
            self.objects["port"][id]["tags"].append(tag)
        return {"policies": self.policies}

    def create(self, kind, fields):
        if kind == "security_group_rule":
            return {}
        made = {"id": fields["name"], "project_id": "service", "created_at": "", "security_group_rules": []}
        made |= {"description": "", "revision_number": 1, "allowed_address_pairs": []} | fields
        with self._lock:
            if kind == "port" and made["fixed_ips"]:
                made = self._port(made)
            self.objects[kind][made["id"]] = copy.deepcopy(made)
        self._wrote()
        return made

    def _port(self, fields):
        network, host = fields["network_id"], fields.get(HOST, "")
        if {network, (host, network)} & self.full or len(self.objects["port"]) >= self.port_quota:
            raise neutron.Error(409, "OverQuota", "there is no room")
        number = 100 + ord(host or "`") - ord("`")
        return fields | {
            "id": f"{network}-{host}",
            "mac_address": f"fa:16:3e:00:00:{number:02x}",
            "fixed_ips": [{"ip_address": f"{CIDRS[network]}.{number}"} | fixed for fixed in fields["fixed_ips"]],
            "status": "DOWN",
            "tags": [],
            HOST: host,
            "binding:vif_type": "binding_failed" if (host, network) in self.unbindable else "ovs",
            "binding:vif_details": {},
        }

    def update(self, kind, id, fields, revision=None):
        self.objects[kind][id] |= copy.deepcopy(fields) | ({"binding:vif_type": "unbound"} if HOST in fields else {})
        self._wrote()
        return copy.deepcopy(self.objects[kind][id])

    def delete(self, kind, id):
        id, _, tag = id.partition("/tags/")
        if tag:
            self.objects[kind][id]["tags"].remove(tag)
        else:
            self.objects[kind].pop(id, None)
        self._wrote()
