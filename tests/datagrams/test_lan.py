import subprocess
import sys
from pathlib import Path

import pytest

from bench.lan import isolated


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_cases_on_a_lan_pass_in_a_network_of_their_own(tmp_path):
    cases = Path(__file__).with_name("on_a_lan.py")
    command = isolated(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", cases)
    result = subprocess.run(command, cwd=cases.parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
