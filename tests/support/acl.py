"""The Valkey users that the docs tell an operator to make."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def documented_user(page, password):
    """The name and the rules in a page's one ACL SETUSER command."""
    (command,) = re.findall(r"^ACL SETUSER (.+)", (DOCS / page).read_text(), re.MULTILINE)
    return command.replace("PASSWORD", password).split()
