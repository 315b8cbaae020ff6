"""Reads a node's settings. A flag wins over its `SEAWALL_*` variable, and that over the TOML file."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from seawall.errors import Invalid
from seawall.events import Policy
from seawall.node.rules import Kind, Rule
from seawall.server import parsers
from seawall.server.access import Right, Token
from seawall.server.parsers import Parser
from seawall.server.settings import FLAGS, Settings
from seawall.wire.names import shown

_PARSERS: dict[str, Parser] = {name: setting.metadata["parse"] for name, setting in FLAGS.items()}
_RULE_PARSERS: dict[str, Parser] = {
    "feed": parsers.pattern,
    "name": parsers.pattern,
    "role": parsers.pattern,
    "token": parsers.pattern,
    "kind": parsers.one_of(*get_args(Kind)),
    "on_slow": parsers.one_of(*get_args(Policy)),
    "max_lag": parsers.whole(1, 10**15),
    "max_age": parsers.duration,
    "allow_block": parsers.boolean,
    "allow_durable": parsers.boolean,
    "allow_multicast": parsers.boolean,
} | {name: parse for name, parse in _PARSERS.items() if name.startswith("slow_")}
_TOKEN_PARSERS: dict[str, Parser] = {
    "name": parsers.name,
    "secret": parsers.filled,
    "secret_from": parsers.from_variable,
}
_TOKEN_PARSERS |= dict.fromkeys(get_args(Right), lambda text: (parsers.pattern(text),))
_LISTS = ("allowed_origins", *get_args(Right))


def load(flags: Mapping[str, str | None], config: Path | None, environment: Mapping[str, str] = os.environ) -> Settings:
    values = _read_file(config) if config else {}
    for name, parse in _PARSERS.items():
        variable = f"SEAWALL_{name.upper()}"
        if (text := flags.get(name)) is not None:
            values[name] = _parsed(parse, text, f"--{name.replace('_', '-')}")
        elif variable in environment:
            values[name] = _parsed(parse, environment[variable], variable)
    settings = Settings(**values)
    if not (settings.token or settings.tokens):
        _check_no_rule_needs_a_token(settings, config)
    return settings


def _check_no_rule_needs_a_token(settings: Settings, config: Path | None) -> None:
    """A line `token = "SECRET"` that is added at the end of a file is the last rule's, and leaves the node open."""
    for number, rule in enumerate(settings.rules, 1):
        if rule.token.strip("*"):
            raise Invalid(
                f"{config}, rule {number}: its `token` is a token's name, and the node has no token: "
                "if that line is the node's secret, move it above the first [[rules]]"
            )


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Invalid(f"cannot read the settings file {path}: {error.strerror}") from None
    except (UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise Invalid(f"{path} is not TOML in UTF-8: {error}") from None
    rules, tokens = table.pop("rules", []), table.pop("tokens", [])
    for what, tables in (("rule", rules), ("token", tokens)):
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            raise Invalid(f"{path}: start each {what} with the line [[{what}s]]")
    values = _read_table(table, _PARSERS, str(path))
    values = {name: path.parent / value if isinstance(value, Path) else value for name, value in values.items()}
    rules = [Rule(**_read_table(rule, _RULE_PARSERS, f"{path}, rule {n}")) for n, rule in enumerate(rules, 1)]
    tokens = [_token(token, f"{path}, token {n}") for n, token in enumerate(tokens, 1)]
    return values | {"rules": tuple(rules), "tokens": tuple(tokens)}


def _token(table: dict[str, Any], where: str) -> Token:
    values = _read_table(table, _TOKEN_PARSERS, where)
    secrets = [values.pop(key) for key in ("secret", "secret_from") if key in values]
    if "name" not in values or len(secrets) != 1:
        raise Invalid(f"{where}: it needs a name, and either a secret or secret_from, the name of a variable")
    return Token(secret=secrets[0], **values)


def _read_table(table: dict[str, Any], known: dict[str, Parser], where: str) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            if name in _PARSERS:
                hint = "move it above the first [[rules]] or [[tokens]]"
            raise Invalid(f"{where}: {shown(key)} is not a setting here: {hint}")
        if name in values:
            raise Invalid(f"{where}: {name} is set twice")
        if name in _LISTS and isinstance(value, list) and all(isinstance(item, str) for item in value):
            values[name] = tuple(each for item in value for each in _parsed(known[name], item, f"{where}: {name}"))
            continue
        if not isinstance(value, str | int | float) or (
            name in ("token", "secret", *_LISTS) and not isinstance(value, str)
        ):
            raise Invalid(f"{where}: {name} takes one value, with text in quotes")
        values[name] = _parsed(known[name], str(value), f"{where}: {name}")
    return values


def _parsed(parse: Parser, text: str, where: str) -> Any:
    try:
        return parse(text)
    except Invalid as error:
        raise Invalid(f"{where}: {error}") from None
