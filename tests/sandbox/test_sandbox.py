"""Tests of `Sandbox` under bubblewrap: the shell, isolation, limits, file transfer and cleanup."""

import asyncio
import gc
import os
import socket
import threading
from pathlib import Path

import psutil
import pytest
from support import sandbox_limits
from support.sandboxes import find_processes, make_sleep_command, start_unprivileged_python
from support.scripted_episodes import needs_sandbox
from support.servers import wait_until

from rollforge import InputError, Sandbox
from rollforge.sandbox.mounts import get_interpreter

pytestmark = needs_sandbox


@pytest.fixture
def sandbox():
    with Sandbox(writable_paths=["/tests"], max_output_bytes=1000) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("command", "exit_code", "timed_out"),
    [
        ("true", 0, False),
        ("exit 3", 3, False),
        ("set -e; false; exit 0", 1, False),
        ("set -x", 0, False),
        ("exec true", 0, False),
        ("kill -9 $$", 137, False),
        ("trap '' EXIT; exit 4", 4, False),
        ("exec >/dev/null 2>&1 <&-", 0, False),
        ("cat; read line", 1, False),
        ("echo 'unclosed", 2, False),
        ("cat <<END", 0, False),
        ("echo $((1 / 0))", 1, False),
        ("break", 0, False),
        ("yes", 137, False),
        ("text=changed; sleep 600", 137, True),
        ("while :; do :; done", 137, True),
        ("kill -STOP $$", 137, True),
    ],
)
def test_shell_state_survives_command(sandbox, command, exit_code, timed_out):
    job = make_sleep_command()
    sandbox.exec("cd /tests; text=$'a\\nb'; export NAME=1; declare -A map=([key]=value); unset USER")
    sandbox.exec(f"greet() {{ echo hello; }}; alias short=greet; {job} &")
    result = sandbox.exec(command, timeout=0.2 if timed_out else 60)
    assert (result.exit_code, result.timed_out) == (exit_code, timed_out)
    state = sandbox.exec('pwd; echo "$text" ${map[key]} ${USER-unset}; printenv NAME; short')
    assert state.output == "/tests\na\nb value unset\n1\nhello\n"
    wait_until(lambda: find_processes(job))


def test_exit_keeps_changes_of_same_command(sandbox):
    sandbox.exec("cd /tmp; count=2; exit")
    assert sandbox.exec("echo $PWD $count").output == "/tmp 2\n"


def test_timeout_returns_partial_output_and_kills_detached_processes(sandbox):
    job = make_sleep_command()
    sandbox.exec("true")
    result = sandbox.exec(f"echo started; (setsid {job} &); trap '' TERM; {job} | cat", timeout=1)
    assert str(result) == "started\n[timed out]"
    assert find_processes(job) == []


def test_output_is_interleaved_decoded_and_truncated(sandbox):
    assert str(sandbox.exec("echo a; echo b >&2; echo c >/dev/stderr; printf é; false")) == "a\nb\nc\né\n[exit code 1]"
    assert sandbox.exec(r"printf 'a\0\377\036'").output == "a\0\ufffd\x1e"
    expected = "".join(f"{index}\n" for index in range(1, 100_001))
    result = sandbox.exec("seq 100000")
    assert result.output == f"{expected[:500]}\n[{len(expected) - 1000} bytes omitted]\n{expected[-500:]}"
    assert result.truncated
    assert sandbox.exec(f"wc -c <<< '{'x' * 100_000}'").output == "100001\n"


def test_host_files_variables_and_network_are_hidden_unless_requested(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "secret-value")
    secret_file = tmp_path / "key"
    secret_file.write_text("key")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        with Sandbox() as sandbox:
            assert "Connection refused" in sandbox.exec(connect).output
            assert "secret-value" not in sandbox.exec("cat /proc/*/environ").output
            for path in (secret_file, __file__, "/etc/shadow", f"/proc/{os.getpid()}/root{__file__}"):
                assert "No such file" in sandbox.exec(f"cat {path}").output
            assert "ModuleNotFoundError" in sandbox.exec("python -c 'import psutil'").output
        with Sandbox(network=True, env={"NAME": "a 'b'"}, mounts={"/key": secret_file}, packages=["psutil"]) as sandbox:
            assert sandbox.exec(f"{connect}; python -c 'import psutil'; echo $NAME; cat /key").output == "a 'b'\nkey"
            assert sandbox.exec("echo > /key").exit_code == 1


def test_writable_path_does_not_hide_python_installation():
    prefix = get_interpreter().parents[1]
    is_in_system_directory = prefix.is_relative_to("/tmp") or prefix == Path("/usr")
    with Sandbox(working_directory="/tmp" if is_in_system_directory else str(prefix)) as sandbox:
        assert sandbox.exec("ls; python -c 'import decimal; print(decimal.Decimal(1))'").output == "1\n"


def test_limits_hold():
    sandbox_limits.assert_limits_hold()


def test_limits_hold_without_root():
    with start_unprivileged_python(Path(sandbox_limits.__file__).read_text()) as process:
        assert process.stdout.read() == "passed\n"


def test_files_and_directories_round_trip(sandbox, tmp_path):
    content = os.urandom(300_000)
    sandbox.exec("cd /tmp; yes &")  # neither affects a transfer
    sandbox.write_file("new/it's a file", content)
    assert sandbox.read_file("/workspace/new/it's a file") == content
    (tmp_path / "source/inner").mkdir(parents=True)
    (tmp_path / "source/inner/run.sh").write_text("echo ran")
    (tmp_path / "source/inner/run.sh").chmod(0o755)
    sandbox.restart()
    sandbox.upload(tmp_path / "source", "/tests")
    sandbox.upload(tmp_path / "source/inner/run.sh", "copy.sh")
    assert sandbox.exec("/tests/inner/run.sh; ./copy.sh").output == "ran\nran\n"
    sandbox.download("/tests", tmp_path / "result")
    sandbox.download("new/it's a file", tmp_path / "result/file")
    assert (tmp_path / "result/inner/run.sh").read_text() == "echo ran"
    assert (tmp_path / "result/file").read_bytes() == content


def test_failed_transfer_raises_and_keeps_sandbox_usable(sandbox):
    sandbox.exec("mkfifo pipe; seq 1000 > large; count=1")
    with pytest.raises(FileNotFoundError, match="missing"):
        sandbox.read_file("missing")
    with pytest.raises(IsADirectoryError, match="/tmp"):
        sandbox.read_file("/tmp")
    with pytest.raises(OSError, match="not a regular file"):
        sandbox.read_file("pipe")
    with pytest.raises(OSError, match="not a regular file"):
        sandbox.write_file("pipe", "text")
    with pytest.raises(OSError, match="max_bytes=10"):
        sandbox.read_file("large", max_bytes=10)
    with pytest.raises(OSError, match="/usr/bin/new: Read-only file system"):
        sandbox.write_file("/usr/bin/new", b"exit\0" * 100_000)
    assert sandbox.exec("echo $count").output == "1\n"


def test_symbolic_links_do_not_redirect_transfer_to_host(sandbox, tmp_path):
    host_file = tmp_path / "key"
    host_file.write_text("host")
    sandbox.exec(f"ln -s {host_file} link; ln -s ../../../../../..{tmp_path} directory; echo text > regular")
    with pytest.raises(FileNotFoundError, match="link"):
        sandbox.read_file("link")
    sandbox.download(".", tmp_path / "result")
    assert [path.name for path in (tmp_path / "result").iterdir()] == ["regular"]
    sandbox.exec(f"mkdir -p {tmp_path}")
    sandbox.write_file("link", "first")
    sandbox.write_file("directory/key", "second")
    assert (host_file.read_text(), sandbox.read_file(str(host_file))) == ("host", b"second")


def test_restart_keeps_only_requested_files(sandbox):
    job = make_sleep_command()
    sandbox.exec(f"setsid {job} & touch work /tests/.a /tmp/a ~/.bashrc /dev/shm/a; mkdir -p /tests/b/c")
    sandbox.exec("chmod 0 /tests/b /tests; export NAME=1; ls() { :; }; cd /tmp")
    wait_until(lambda: find_processes(job))
    sandbox.restart()
    assert find_processes(job) == []
    command = "echo $PWD $NAME; ls; find /tests /tmp ~ /dev/shm -mindepth 1 ! -name .shell-state"
    assert sandbox.exec(command).output == "/workspace\nwork\n"
    sandbox.exec("touch /tests/kept")
    sandbox.restart(keep=["/tests"])
    assert sandbox.exec(command).output == "/workspace\n/tests/kept\n"
    with pytest.raises(InputError, match="keep has '/other'"):
        sandbox.restart(keep=["/other"])


def test_async_commands_run_concurrently_without_threads_and_can_be_cancelled():
    job = make_sleep_command()

    async def run_commands():
        sandboxes = [Sandbox() for _ in range(8)]
        for sandbox in sandboxes:
            await sandbox.exec_async("count=1")
        thread_count = threading.active_count()
        tasks = [asyncio.create_task(sandbox.exec_async(job)) for sandbox in sandboxes]
        async with asyncio.timeout(30):
            while len(find_processes(job)) < 8:
                await asyncio.sleep(0.05)
        assert threading.active_count() <= thread_count
        tasks[0].cancel()
        assert (await sandboxes[0].exec_async("echo $count")).output == "1\n"
        assert len(find_processes(job)) == 7
        await asyncio.gather(*(sandbox.close_async() for sandbox in sandboxes))
        for task in tasks[1:]:
            with pytest.raises(RuntimeError, match="sandbox is closed"):
                await task

    asyncio.run(run_commands())
    assert find_processes(job) == []


def test_close_and_garbage_collection_leak_no_process_or_descriptor(sandbox):
    sandbox.exec("true")
    process = psutil.Process()
    children = set(process.children(recursive=True))
    descriptor_count = process.num_fds()
    with Sandbox() as closed_sandbox:
        closed_sandbox.exec("sleep 600 &")
    assert set(process.children(recursive=True)) <= children
    with pytest.raises(RuntimeError, match="sandbox is closed"):
        closed_sandbox.exec("true")
    Sandbox().exec("sleep 600 &")
    gc.collect()
    wait_until(lambda: set(process.children(recursive=True)) <= children and process.num_fds() <= descriptor_count)


def test_processes_die_when_owner_is_killed():
    job = make_sleep_command()
    with start_unprivileged_python(f"import rollforge; rollforge.Sandbox().exec('setsid {job} & {job}')") as process:
        wait_until(lambda: len(find_processes(job)) == 2)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert psutil.wait_procs(descendants, timeout=30)[1] == []


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        ({"timeout": 0}, "timeout should be a finite number above 0"),
        ({"max_memory_bytes": 512}, "max_memory_bytes should be an integer of at least"),
        ({"network": "none"}, "network should be True or False"),
        ({"writable_paths": "/app"}, "writable_paths should be a list"),
        ({"working_directory": "app"}, "needs a normalized absolute path"),
        ({"writable_paths": ["/logs", "/logs/verifier"]}, "/logs/verifier is inside the writable directory /logs"),
        ({"env": {"A B": "1"}}, "entry 'A B'"),
        ({"mounts": {"/data": "/missing"}}, "/missing, which does not exist"),
        ({"packages": ["not-installed"]}, "packages has 'not-installed', which is not installed"),
        ({"provider": "podmann"}, "Did you mean 'podman'"),
        ({"provider": "bubblewrap", "image": "name"}, "cannot run an image"),
        ({"provider": "docker"}, "needs image or dockerfile"),
    ],
)
def test_invalid_argument_raises(arguments, error_message):
    with pytest.raises(InputError, match=error_message):
        Sandbox(**arguments)


def test_provider_loads_from_entry_point(tmp_path, monkeypatch):
    (tmp_path / "site_provider.py").write_text(
        "from rollforge.sandbox.providers.bubblewrap import BubblewrapProvider\n"
        "class Provider(BubblewrapProvider):\n"
        "    async def create(self):\n"
        "        await super().create()\n"
        "        self.working_directory = '/tmp'\n"
    )
    metadata_directory = tmp_path / "site_provider-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: site_provider\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[rollforge.sandbox_providers]\nsite = site_provider:Provider")
    monkeypatch.syspath_prepend(tmp_path)
    with Sandbox(provider="site") as sandbox:
        assert sandbox.exec("pwd").output == "/tmp\n"
