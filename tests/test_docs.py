"""The Python examples in the README and the docs run."""

import ast
import asyncio
import re
from pathlib import Path

import pytest

import seawall

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
    if "seawall" in code or "fabric" in code
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_shows_something(name, capsys):
    code, names = compile(EXAMPLES[name], name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {"seawall": seawall}

    async def with_fabric():
        async with seawall.connect("memory://") as names["fabric"]:
            await names["fabric"].map("prices").set("AAPL", 1)
            await eval(code, names)

    if "connect(" in EXAMPLES[name] or "fabric" not in EXAMPLES[name]:
        exec(code, names)
    else:
        asyncio.run(with_fabric())
    assert capsys.readouterr().out
