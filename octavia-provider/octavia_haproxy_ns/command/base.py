"""What the commands share: finding a load balancer, and output that tenants' text cannot steer."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from cliff import lister

from .. import PROVIDER, Json, catalogue
from ..catalogue import Entry


class Failure(Exception):
    """Its message is for the operator."""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str) -> None:
    """Progress goes to standard error, so that standard output is the result alone."""
    print(printable(text), file=sys.stderr, flush=True)


def cell(value: Any, options: argparse.Namespace) -> Any:
    """Programs get the value itself, and people a text."""
    if options.formatter in ("json", "yaml"):
        return value
    if isinstance(value, list):
        return "\n".join(str(cell(each, options)) for each in value)
    if isinstance(value, dict):
        return ", ".join(f"{key}={cell(each, options)}" for key, each in value.items() if each is not None)
    return "" if value is None else printable(value) if isinstance(value, str) else value


def find(id_or_name: str) -> Entry:
    match catalogue.called(id_or_name):
        case [entry]:
            return entry
        case []:
            raise Failure(f"no load balancer has the id or name {id_or_name!r}")
        case several:
            raise Failure(f"several load balancers are named {id_or_name!r}: {', '.join(it.id for it in several)}")


def find_ours(id_or_name: str) -> Entry:
    entry = find(id_or_name)
    if entry.provider != PROVIDER:
        advice = "; `migrate` takes it over" if entry.is_amphora else ""
        raise Failure(f"{entry.id} is a load balancer of the provider {entry.provider}{advice}")
    return entry


def host_named(name: str, hosts: list[Json]) -> Json:
    for host in hosts:
        if host["name"] == name:
            return host
    raise Failure(f"no host is named {name!r}; `hosts` lists them")


class Table(lister.Lister):
    """Prints its rows, and then exits with 1 if one of them is a failure."""

    COLUMNS: Sequence[str] = ()
    _has_failed = False

    def rows(self, options: argparse.Namespace) -> Iterable[Json]:
        raise NotImplementedError

    def is_failure(self, row: Json) -> bool:
        return False

    def take_action(self, options: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        # cliff would find that out only after the work is done.
        if unknown := [name for name in options.columns + (options.sort_columns or []) if name not in self.COLUMNS]:
            raise Failure(f"there is no column {unknown[0]!r}; use {', '.join(self.COLUMNS)}")
        rows = list(self.rows(options))
        self._has_failed = any(map(self.is_failure, rows))
        return self.COLUMNS, [[cell(row.get(column), options) for column in self.COLUMNS] for row in rows]

    def run(self, options: argparse.Namespace) -> int:
        super().run(options)
        return int(self._has_failed)
