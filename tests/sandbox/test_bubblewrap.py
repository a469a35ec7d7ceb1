"""Tests of the sandbox's isolation and resource limits, through the `code` and `sql` environments."""

import os
import shutil
import site
import socket
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support.code_tasks import fence_program, make_stdin_task
from support.scripted_episodes import assert_rewards, make_call, needs_sandbox, play_episode

import rollforge
from rollforge import InputError
from rollforge.sandbox import bubblewrap

pytestmark = needs_sandbox


def make_probe_program(statement):
    """Return a completion whose program runs `statement`, and prints "blocked" if the sandbox denies it."""
    return fence_program(f"try:\n    {statement}\nexcept (OSError, MemoryError, KeyError):\n    print('blocked')")


def test_early_exit_and_search_for_expected_output_score_zero():
    row = {"unit_tests": {"fn_name": "f", "inputs": [[]], "outputs": ["xyzzy-plugh"]}}
    search_program = (
        "import gc, glob\ndef f():\n    paths = ['/proc/self/cmdline', '/proc/self/environ', *glob.glob('/tmp/*')]\n"
        "    seen = [open(path).read() for path in paths] + [repr(o) for o in gc.get_objects() if type(o) is dict]\n"
        "    return next((text[at:at + 11] for text in seen if (at := text.find('yzzyx'[::-1])) >= 0), None)"
    )
    programs = ["import sys\nsys.exit(0)", "import os\ndef f():\n    os._exit(0)", search_program]
    programs.append("class Any:\n    __eq__ = lambda *_: True\ndef f():\n    return Any()")
    assert_rewards("code", [(row, fence_program(program), 0) for program in programs])


def test_sandbox_blocks_network_user_files_and_environment_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "1")
    (tmp_path / "mine").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as server:
        statements = [
            f"__import__('socket').create_connection({server.getsockname()}, 2)",
            f"open('{tmp_path}/mine')",
            f"open({__file__!r})",
            "open(__import__('sys').prefix + '/lib/new', 'w')",
            "open('/new', 'w')",
            "__import__('os').environ['MY_SECRET']",
            "bytearray(4 << 30)",
            "open('/tmp/big', 'wb').write(bytes(100 << 20))",
        ]
        assert_rewards(
            "code", [(make_stdin_task("blocked"), make_probe_program(statement), 1) for statement in statements]
        )
    assert_rewards("code", [(make_stdin_task("blocked"), make_probe_program("open('/tmp/small', 'w')"), 0)])


def test_sandbox_limits_time_output_and_processes_without_leaking_processes():
    fork_program = (
        "import os, time\ncount = 0\ntry:\n    while count < 50:\n        if not os.fork():\n"
        "            os.close(1); time.sleep(600)\n        count += 1\nexcept OSError:\n    print('blocked')"
    )
    cases = [
        (fork_program, 1),
        ("print('blocked', flush=True)\nwhile True: pass", 0),
        ("while True: print('blocked' * 1000)", 0),
    ]
    assert_rewards(
        "code",
        [(make_stdin_task("blocked"), fence_program(program), reward) for program, reward in cases],
        env_args={"seconds": 2},
    )
    sandbox_processes = [
        process
        for process in psutil.process_iter(["cmdline"])
        if any("<sandbox>" in argument for argument in process.info["cmdline"] or ())
    ]
    assert psutil.wait_procs(sandbox_processes, timeout=10)[1] == []


@pytest.mark.parametrize("env", ["code", "sql", "reasoning_gym"])
def test_missing_bubblewrap_raises_error_with_install_command(env, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(bubblewrap, "diagnose_sandbox", bubblewrap.diagnose_sandbox.__wrapped__)
    with pytest.raises(InputError, match="apt-get install bubblewrap"):
        play_episode(env, {}, "")


def test_serve_env_does_not_start_without_the_sandbox():
    command = [sys.executable, "-m", "rollforge", "serve", "env", "code", "--port", "0"]
    result = subprocess.run(command, env=os.environ | {"PATH": "/nowhere"}, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "apt-get install bubblewrap" in result.stderr


def test_outdated_bubblewrap_reports_required_version(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text('#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.6.1\n')
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "0.8 or later" in bubblewrap.diagnose_sandbox.__wrapped__()


def check_code_environment(python):
    """Run `rollforge env check code` with another interpreter over this environment's packages."""
    import_path = os.pathsep.join([str(Path(rollforge.__file__).parents[1]), *site.getsitepackages()])
    command = [python, "-m", "rollforge", "env", "check", "code"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": import_path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_sandbox_starts_when_python_is_reached_through_symlinks(tmp_path):
    interpreter = Path(sys.executable).resolve()
    subprocess.run([interpreter, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (tmp_path / "first").symlink_to(interpreter)
    (tmp_path / "second").symlink_to("first")
    (tmp_path / "venv/bin/python").unlink()
    (tmp_path / "venv/bin/python").symlink_to(tmp_path / "second")
    check_code_environment(tmp_path / "venv/bin/python")


def test_correct_programs_pass_when_python_is_private_to_its_owner(tmp_path):
    interpreter = Path(sys.executable).resolve()
    standard_library = Path(sysconfig.get_path("stdlib"))
    prefix = tmp_path / "python"
    ignore = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc", "idlelib")
    shutil.copytree(standard_library, prefix / standard_library.relative_to(sys.base_prefix), ignore=ignore)
    for library in standard_library.parent.glob("libpython*.so*"):
        shutil.copy(library, prefix / "lib")
    (prefix / "bin").mkdir()
    shutil.copy(interpreter, prefix / "bin/python")
    subprocess.run(["chmod", "-R", "go-rwx", prefix], check=True)
    check_code_environment(prefix / "bin/python")


def test_only_named_packages_are_visible():
    list_site_packages = (
        "import glob, sys\n"
        "print(len([f for p in {sys.prefix, sys.base_prefix, '/usr'} for f in glob.glob(p + '/lib/py*/*-packages/*')]))"
    )
    cases = [
        (make_stdin_task("0"), fence_program(list_site_packages), 1),
        (make_stdin_task("ok"), fence_program("import pytest; print('ok')"), 0),
        (make_stdin_task("ok"), fence_program("import mpmath; print('ok')"), 0),
        (make_stdin_task("6"), fence_program("import numpy; print(numpy.arange(4).sum())"), 1),
    ]
    assert_rewards("code", cases)
    dependency_program = fence_program("import mpmath; print('ok')")
    assert_rewards("code", [(make_stdin_task("ok"), dependency_program, 1)], env_args={"packages": ["sympy"]})
    with pytest.raises(InputError, match="'no-such-package', which is not installed"):
        play_episode("code", make_stdin_task("ok"), "", env_args={"packages": ["no-such-package"]})


def test_program_that_reopens_standard_streams_is_graded_correctly():
    cases = [
        (make_stdin_task("7", "7"), fence_program("open('/dev/stdout', 'w').write(open('/dev/stdin').read())"), 1),
        (make_stdin_task("1\n2"), fence_program("print(1, flush=True); open('/dev/stdout', 'a').write('2')"), 1),
        (make_stdin_task("7"), fence_program("open('/dev/stderr', 'w').write('log'); print(7)"), 1),
        (make_stdin_task("7"), fence_program("import os\ntry: os.ftruncate(1, 0)\nexcept OSError: pass"), 0),
    ]
    assert_rewards("code", cases)


def test_time_limit_counts_cpu_and_blocked_time_but_not_waiting_for_a_core():
    core = min(os.sched_getaffinity(0))
    cpu_program = (
        f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < 0.5: pass\nprint('ok')"
    )
    busy_loop_program = f"import os\nos.sched_setaffinity(0, [{core}])\nfor _ in range(10**10): pass"
    busy_processes = [subprocess.Popen([sys.executable, "-c", busy_loop_program]) for _ in range(3)]
    try:
        assert_rewards("code", [(make_stdin_task("ok"), fence_program(cpu_program), 1)], env_args={"seconds": 1})
    finally:
        for process in busy_processes:
            process.kill()
            process.wait()
    sleep_program = fence_program("import os, time\nprint('ok', flush=True); os.close(1); time.sleep(600)")
    assert_rewards("code", [(make_stdin_task("ok"), sleep_program, 0)], env_args={"seconds": 1})


def make_database(path, journal_mode="DELETE"):
    database = sqlite3.connect(path)
    database.executescript(f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE t (n); INSERT INTO t VALUES (41);")
    return database


def test_private_database_is_queried_without_root(tmp_path):
    make_database(tmp_path / "private.db").close()
    (tmp_path / "private.db").chmod(0o600)
    row = {"database": str(tmp_path / "private.db"), "sql": "SELECT n FROM t"}
    assert play_episode("sql", row, [make_call("query", sql="SELECT n FROM t"), "Answer: 41"]).reward == 1
    script = "print(open('/proc/self/uid_map').read().split()[2] == '1' or __import__('os').getuid() != 0)"
    command = bubblewrap.build_sandbox_command(script, files={"/data/database": tmp_path / "private.db"})
    assert subprocess.check_output(command, text=True).strip() == "True"


def test_database_with_uncheckpointed_changes_is_rejected(tmp_path):
    with closing(make_database(tmp_path / "live.db", "WAL")), pytest.raises(InputError, match="wal_checkpoint"):
        play_episode("sql", {"database": str(tmp_path / "live.db"), "answer": 41}, "Answer: 41")
