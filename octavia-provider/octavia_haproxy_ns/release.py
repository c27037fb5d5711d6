"""Whether the provider can work with this Octavia.

It reads Octavia's tables, so the schema decides. Under one that it does not know, it could miss a setting that
restricts access, or take a load balancer for deleted.
"""

import functools
from importlib import metadata

import sqlalchemy as sa
from octavia.db import api

RELEASES = ("17", "18", "19")
# Alembic's revisions. These releases all have the same.
SCHEMAS = ("fabf4983846b",)

_VERSIONS = sa.table("alembic_version", sa.column("version_num"))


class Unsupported(Exception):
    """Its message is for the operator."""


def check() -> str:
    """Names the release and the schema. It asks the database each time, because a migration restarts nothing."""
    version, schema = _installed("octavia"), _schema()
    if not schema:
        raise Unsupported(
            "Octavia's database has no schema: check [database] connection, or run `octavia-db-manage upgrade head`"
        )
    if schema not in SCHEMAS:
        raise Unsupported(
            f"Octavia {version} has the database schema {schema}, which the haproxy_ns provider does not know."
            f" It knows {', '.join(SCHEMAS)}, of Octavia {RELEASES[0]} to {RELEASES[-1]}."
            " Upgrade the provider if the schema is newer, or Octavia and its database if it is older"
        )
    remark = "" if version.partition(".")[0] in RELEASES else " (not tested with this provider)"
    return f"Octavia {version}{remark}, schema {schema}"


@functools.cache
def _installed(package: str) -> str:
    return metadata.version(package)


def _schema() -> str:
    with api.get_engine().connect() as connection:
        if not sa.inspect(connection).has_table(_VERSIONS.name):
            return ""
        return " and ".join(sorted(connection.scalars(sa.select(_VERSIONS))))
