"""Every command has a help page."""

import re

import pytest
import typer
from typer.testing import CliRunner

from seawall.cli import app_for


def commands(command, words=()):
    yield pytest.param(words, command, id=" ".join(("seawall", *words)))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, (*words, name))


@pytest.mark.parametrize(("words", "command"), list(commands(typer.main.get_command(app_for("")))))
def test_a_help_page_prints_with_the_whole_text_of_each_option(words, command, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 1000)  # so that no text is wrapped
    result = CliRunner().invoke(app_for(""), [*words, "--help"], catch_exceptions=False)
    page = re.sub(r"\x1b\[[0-9;]*m", "", result.output)
    assert result.exit_code == 0 and "Usage:" in page
    texts = [option.help for option in command.params if getattr(option, "help", "") and not option.hidden]
    assert [text for text in texts if text not in page] == []  # Rich takes words in square brackets for markup
