"""Prepares the environment for a command that reaches a node or a cluster, and names variables that are misspelt."""

import logging
import os

from seawall.base import variables
from seawall.cli.display.terminal import say

_CLIENT_SECRETS = ("SEAWALL_URL", "SEAWALL_TOKEN")
_CLUSTER_SECRETS = ("SEAWALL_ENGINE", "SEAWALL_CLUSTER_PASSWORD")
_TOPOLOGY = "SEAWALL_TOPOLOGY"


def check_for_client() -> None:
    _name_near_misses(_CLIENT_SECRETS)
    logging.getLogger("seawall.client").addHandler(logging.NullHandler())  # or the client would name them again


def clean_for_cluster() -> None:
    """Rewrites the variables that Typer reads itself: each gets its cleaned value, or is removed if that is empty."""
    _name_near_misses(_CLUSTER_SECRETS, _TOPOLOGY)
    values = {name: variables.read_secret(name) for name in _CLUSTER_SECRETS} | {_TOPOLOGY: variables.read(_TOPOLOGY)}
    for name, value in values.items():
        os.environ.pop(name + variables.FILE_SUFFIX, None)
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def _name_near_misses(secrets: tuple[str, ...], *others: str) -> None:
    known = [*secrets, *(name + variables.FILE_SUFFIX for name in secrets), *others]
    for name, meant in variables.near_misses(known).items():
        if not variables.is_set(meant):
            say(f"seawall: {variables.ignored(name, meant)}")
