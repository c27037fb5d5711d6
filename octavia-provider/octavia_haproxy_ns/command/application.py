"""The commands and their common options. It is built on cliff, as `openstack` is."""

import argparse
import logging
from importlib import metadata
from typing import Any

from cliff import app, commandmanager
from octavia.common import config
from oslo_config import cfg

from .. import release
from .base import Failure
from .doctor import Doctor
from .migrate import Migrate
from .moves import Drain, Move, Rebalance
from .views import Hosts, Show

NAME = "octavia-haproxy-ns"
COMMANDS = (Hosts, Show, Drain, Move, Rebalance, Migrate, Doctor)


class Application(app.App):
    NAME = NAME

    def __init__(self) -> None:
        commands = commandmanager.CommandManager(None)
        for command in COMMANDS:
            commands.add_command(command.__name__.lower(), command)
        description = "Operates the hosts and load balancers of Octavia's haproxy_ns provider."
        super().__init__(description, metadata.version(NAME), commands, deferred_help=True)

    def build_option_parser(
        self, description: Any, version: Any, argparse_kwargs: Any = None
    ) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = super().build_option_parser(description, version, {"allow_abbrev": False})
        for flag, meaning in [
            ("--config-file", "As for Octavia's services; by default /etc/octavia/octavia.conf."),
            ("--config-dir", "A directory of further files."),
        ]:
            parser.add_argument(flag, action="append", default=[], metavar="PATH", help=meaning)
        return parser

    def configure_logging(self) -> None:
        super().configure_logging()
        # The libraries' retries and deprecations are not the operator's business.
        logging.getLogger().setLevel(logging.DEBUG if self.options.debug else logging.CRITICAL)
        self.LOG.setLevel(logging.ERROR)

    def interact(self) -> None:
        """With no command, cliff would open a shell."""
        self.run(["--help"])

    def prepare_to_run_command(self, command: object) -> None:
        if not isinstance(command, COMMANDS):
            return
        files = [f"--config-file={path}" for path in self.options.config_file]
        config.init(files + [f"--config-dir={path}" for path in self.options.config_dir])
        if not cfg.CONF.database.connection:
            raise Failure("no [database] connection is set: name Octavia's configuration with --config-file")
        # By default oslo would try for 100 s.
        cfg.CONF.set_override("max_retries", 0, "database")
        if not isinstance(command, Doctor):
            release.check()
