import subprocess
import sys

import pytest

# Sends SIGINT at the moment when a module is first imported, then runs the command as `python -m rollforge` does.
INTERRUPT_AT_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("rollforge", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["rollforge.errors", "argparse", "pydantic", "rollforge.cli.train"])
def test_sigint_during_startup_exits_without_traceback(module, tmp_path):
    command = [sys.executable, "-c", INTERRUPT_AT_IMPORT.format(module=module), "train", "quickstart"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 130
    assert "Traceback" not in result.stderr
