"""Tests of `Sandbox` with a real Podman and Apptainer, on an image that is built from the host's files."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.harbor_tasks import assert_command_rewards, make_test_script, write_files, write_task
from support.sandboxes import create_root_directory, find_processes, make_sleep_command, start_unprivileged_python
from support.servers import wait_until

from rollforge import EpisodeError, InputError, Sandbox

needs_podman = pytest.mark.skipif(not shutil.which("podman"), reason="needs podman")
needs_apptainer = pytest.mark.skipif(not shutil.which("apptainer"), reason="needs apptainer")


def run_podman(*arguments):
    return subprocess.run(["podman", *arguments], capture_output=True, text=True, check=True).stdout.split()


@pytest.fixture(scope="module")
def dockerfile():
    """Yield a Dockerfile, and give Podman a private store, with no registry and no network for builds."""
    # The directory's path is short, since it contains sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as name, pytest.MonkeyPatch.context() as monkeypatch:
        home = Path(name)
        create_root_directory(home / "context/root")
        (home / "context/Dockerfile").write_text("FROM scratch\nCOPY root /\nENV PATH=/bin NAME=image\nWORKDIR /app\n")
        files = {
            "CONTAINERS_STORAGE_CONF": f'[storage]\ndriver="vfs"\ngraphroot="{home}/store"\nrunroot="{home}/run"',
            # crun does not support a mix of cgroups v1 and v2.
            "CONTAINERS_CONF": f'[containers]\nnetns="none"\n[engine]\nruntime="runc"\ntmp_dir="{home}/state"',
            "CONTAINERS_REGISTRIES_CONF": "",
        }
        for variable, content in files.items():
            (home / variable).write_text(content)
            monkeypatch.setenv(variable, str(home / variable))
        (home / ".config/containers").mkdir(parents=True)
        policy = {"default": [{"type": "insecureAcceptAnything"}]}
        (home / ".config/containers/policy.json").write_text(json.dumps(policy))
        monkeypatch.setenv("HOME", name)
        monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
        yield home / "context/Dockerfile"


def assert_shell_transfer_and_restart_work(sandbox):
    """Check a sandbox that has the writable path /tests, the mount /data, and the working directory /app."""
    job = make_sleep_command()
    assert sandbox.exec(f"{job} & count=1; echo kept > /etc/note; cat /data; pwd; exit 3").output == "mounted/app\n"
    assert sandbox.exec("echo > /data").exit_code == 1
    assert sandbox.exec("sleep 600", timeout=0.2).timed_out
    assert sandbox.exec("echo $count ${http_proxy-unset}").output == "1 unset\n"
    assert sandbox.exec("cat /proc/net/dev").output.count(":") == 1  # only the loopback interface
    content = os.urandom(200_000)
    sandbox.write_file("file", content)
    sandbox.exec("echo > /tests/planted; echo > /tmp/planted")
    assert len(find_processes(job)) == 1
    sandbox.restart()
    assert find_processes(job) == []
    assert sandbox.exec("echo $count; cat /etc/note; ls /tests; ls /tmp").output == "\nkept\n"
    assert sandbox.read_file("/app/file") == content
    sandbox.exec(f"{job} &")
    sandbox.close()
    assert find_processes(job) == []


@pytest.fixture
def sandbox_arguments(tmp_path):
    (tmp_path / "data").write_text("mounted")
    return {"writable_paths": ["/tests"], "mounts": {"/data": tmp_path / "data"}}


@needs_podman
def test_podman_runs_dockerfile_and_removes_container(dockerfile, sandbox_arguments):
    with Sandbox(dockerfile=dockerfile, **sandbox_arguments) as sandbox:
        assert sandbox.exec("echo $NAME").output == "image\n"
        assert_shell_transfer_and_restart_work(sandbox)
    assert run_podman("ps", "--all", "--quiet") == []


@needs_podman
def test_podman_limits_total_disk_use(dockerfile):
    with Sandbox(dockerfile=dockerfile, max_disk_bytes=2 << 20) as sandbox:
        result = sandbox.exec("head -c 2M /dev/zero > a; head -c 2M /dev/zero > b; sleep 600")
        assert (result.exit_code, result.timed_out) == (137, False)
        assert sandbox.exec("ls").output == "a\nb\n"


@needs_podman
def test_podman_reuses_image_and_removes_container_when_owner_is_killed(dockerfile):
    with Sandbox(dockerfile=dockerfile) as sandbox:
        sandbox.exec("true")
    image_ids = run_podman("images", "--all", "--quiet")
    job = make_sleep_command()
    source = f"import rollforge; rollforge.Sandbox(dockerfile={str(dockerfile)!r}).exec({job!r})"
    with subprocess.Popen([sys.executable, "-c", source]) as process:
        try:
            wait_until(lambda: find_processes(job))
        finally:
            process.kill()
    wait_until(lambda: not find_processes(job) and not run_podman("ps", "--all", "--quiet"))
    assert run_podman("images", "--all", "--quiet") == image_ids


@pytest.mark.parametrize("arguments", [{"image": "ubuntu"}, {"dockerfile": "Dockerfile"}])
def test_stopped_docker_daemon_is_reported(arguments, tmp_path, monkeypatch):
    write_files(tmp_path, {"Dockerfile": "FROM ubuntu", "docker": "#!/bin/sh\necho Cannot connect >&2; exit 1"})
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EpisodeError, match=r"Start its daemon.*Cannot connect"):
        Sandbox(provider="docker", **arguments).exec("true")


@needs_podman
@pytest.mark.usefixtures("dockerfile")
def test_podman_reports_missing_image_and_rebuilds_changed_dockerfile(tmp_path):
    with pytest.raises(InputError, match="run `podman pull localhost/missing` first"):
        Sandbox(image="localhost/missing").exec("true")
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY file /\n")
    with pytest.raises(EpisodeError, match="podman could not build"):
        Sandbox(dockerfile=tmp_path / "Dockerfile").exec("true")
    (tmp_path / "file").write_text("")
    with (
        Sandbox(dockerfile=tmp_path / "Dockerfile") as sandbox,
        pytest.raises(EpisodeError, match=r"(?s)start: .*bash"),
    ):
        sandbox.exec("true")


@needs_apptainer
def test_apptainer_runs_image_directory(tmp_path, sandbox_arguments, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    create_root_directory(tmp_path / "root")
    if os.getuid() == 0:  # commands run as nobody, and can change only that user's files
        subprocess.run(["chown", "-R", "nobody:", tmp_path / "root"], check=True)
    arguments = {"image": str(tmp_path / "root"), "provider": "apptainer", "working_directory": "/app"}
    with Sandbox(**arguments, **sandbox_arguments, max_disk_bytes=4 << 20) as sandbox:
        command = "head -c 3M /dev/zero > ~/a && head -c 3M /dev/zero > /tmp/b; rm ~/a /tmp/b"
        assert "No space left" in sandbox.exec(command).output
        assert_shell_transfer_and_restart_work(sandbox)


@needs_apptainer
def test_apptainer_works_without_root():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        create_root_directory(Path(directory))
        sandbox = f"rollforge.Sandbox(image={directory!r}, provider='apptainer')"
        with start_unprivileged_python(f"import rollforge; print({sandbox}.exec('echo > a; pwd; ls'))") as process:
            assert process.stdout.read() == "/workspace\na\n\n"


@needs_podman
def test_harbor_task_is_graded_in_a_fresh_container(dockerfile, tmp_path):
    files = {"environment/calc.py": None, "tests/test.sh": make_test_script('[[ $(cat answer) == "$NAME" ]]')}
    shutil.copytree(dockerfile.parent, write_task(tmp_path, files) / "environment", symlinks=True)
    assert_command_rewards(tmp_path, {"echo image >answer": 1, "printf '#!/bin/sh\\necho image' >/bin/cat": 0})
