"""The provider's own section of octavia.conf."""

from typing import Any

from oslo_config import cfg

from . import PROVIDER

OPTIONS = [
    cfg.StrOpt(
        "coordination_url",
        secret=True,
        help="The tooz URL of an etcd or a Redis that holds the leader's lock. By default Octavia's database does.",
    ),
    cfg.StrOpt("metrics_address", help="ADDRESS:PORT at which the driver agent serves Prometheus metrics."),
    cfg.IntOpt(
        "max_evacuated_percent",
        default=50,
        min=0,
        max=100,
        help="When more of the hosts than this fail together, and more than one, none of them is evacuated.",
    ),
]


def load() -> Any:
    cfg.CONF.register_opts(OPTIONS, group=PROVIDER)
    return cfg.CONF[PROVIDER]


def default_connection_limit() -> int | None:
    """Octavia's, if the operator has set it. Its default is the hosts' own, which costs an idle listener less."""
    is_set = cfg.CONF.get_location("default_connection_limit", "haproxy_amphora").location.is_user_controlled
    return int(cfg.CONF.haproxy_amphora.default_connection_limit) if is_set else None
