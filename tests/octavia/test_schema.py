"""A migration that the provider has not been made for."""

import contextlib
from collections.abc import Iterator

import pytest
from cloud import Cloud, Json, Refused, log_of, sql, wait_for

pytestmark = [pytest.mark.backend("ovn"), pytest.mark.lengthy]

UNKNOWN = "0123456789ab"


@contextlib.contextmanager
def migrated() -> Iterator[None]:
    known = sql("SELECT version_num FROM alembic_version")
    sql(f"UPDATE alembic_version SET version_num = '{UNKNOWN}'")
    try:
        yield
    finally:
        sql(f"UPDATE alembic_version SET version_num = '{known}'")


def test_the_api_and_the_agent_refuse_an_unknown_schema_by_name_while_traffic_goes_on(cloud: Cloud, lb: Json) -> None:
    log, ports = log_of("driver-agent"), cloud.base_ports(lb)
    with migrated():
        for request in (cloud.create, lambda: cloud.rename(lb, "refused"), lambda: cloud.delete(lb)):
            with pytest.raises(Refused, match=f"schema {UNKNOWN}, which the haproxy_ns provider does not know"):
                request()
        wait_for("the agent's refusal", lambda: f"schema {UNKNOWN}" in log_of("driver-agent").removeprefix(log))
        wait_for("the agent to stop leading", lambda: not cloud.a.is_in_contact())
        cloud.wait_until_serving(lb)
    cloud.rename(lb, "accepted")
    assert [port["id"] for port in cloud.base_ports(lb)] == [port["id"] for port in ports]
