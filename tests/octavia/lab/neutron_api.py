"""Neutron's API with its policy loaded. Loading it at the first request fails others that come meanwhile."""

from neutron import policy
from neutron.wsgi.api import application

__all__ = ["application"]

policy.init()
