"""Turns a JSON list of amphorae into one of the configurations that Octavia renders. It needs Octavia's Python."""

import json
import sys
from pathlib import Path

from octavia.common import config, constants
from octavia.common import data_models as models
from octavia.common.jinja.haproxy.combined_listeners.jinja_cfg import JinjaTemplater

# Octavia's default of 50,000 needs more descriptors than a container may have.
CONNECTIONS = 2000
LIVE = {"enabled": True, "provisioning_status": constants.ACTIVE}


def render(
    *,
    home: str,
    version: str,
    vip: str,
    ports: dict[str, int],
    member: tuple[str, int],
    certificate: str,
    log: str,
    logs: bool,
) -> str:
    settings = config.cfg.CONF
    settings.set_override("base_cert_dir", home, "haproxy_amphora")
    balancer = models.LoadBalancer(
        id="lb", project_id="bench", vip=models.Vip(ip_address=vip), topology=constants.TOPOLOGY_SINGLE, **LIVE
    )
    files = Path(home, balancer.id)
    files.mkdir(parents=True)
    for protocol, port in ports.items():
        pool = models.Pool(
            id="pool",
            protocol="TCP" if protocol == "TCP" else "HTTP",
            lb_algorithm="ROUND_ROBIN",
            members=[models.Member(id="member", ip_address=member[0], protocol_port=member[1], weight=1, **LIVE)],
            **LIVE,
        )
        listener = models.Listener(
            id=protocol,
            protocol=protocol,
            protocol_port=port,
            connection_limit=CONNECTIONS,
            load_balancer=balancer,
            default_pool=pool,
            pools=[pool],
            **LIVE,
        )
        if protocol == "TERMINATED_HTTPS":
            listener.tls_certificate_id = "certificate"
            listener.tls_ciphers = settings.api_settings.default_listener_ciphers
            listener.tls_versions = settings.api_settings.default_listener_tls_versions
            listener.alpn_protocols = settings.api_settings.default_listener_alpn_protocols
            (files / f"{listener.id}.pem").write_text(f"{certificate}\n")
        balancer.listeners.append(listener)
    templater = JinjaTemplater(base_amp_path=home, base_crt_dir=home, log_http=log, connection_logging=logs)
    return str(templater.build_config(models.Amphora(id="amphora"), balancer.listeners, {}, version.split("."), {}))


if __name__ == "__main__":
    config.cfg.CONF([], default_config_files=[])
    json.dump([render(**amphora) for amphora in json.load(sys.stdin)], sys.stdout)
