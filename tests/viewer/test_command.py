"""`rollforge view` and its server, without a browser."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from support.viewer_runs import add_steps, create_run_directory, make_episode, start_viewer

import rollforge
from rollforge.cli.main import main
from rollforge.runs.directory import EPISODES, RunDirectory
from rollforge.viewer import export, runs


def send_request(viewer, path, method="GET", key=None, **headers):
    """Send a request to the viewer and return (status, body). `key` replaces the secret URL prefix."""
    address = urlsplit(viewer.url)
    connection = http.client.HTTPConnection(address.netloc, timeout=30)
    path = (address.path[:-1] if key is None else key) + path
    connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def export_runs(run_directory, file):
    """Export the viewer for `run_directory` to `file`, and return the runs embedded in it."""
    assert main(["view", str(run_directory), "--export", str(file)]) == 0
    return json.loads(re.search(r'id="report">(.*?)</script>', file.read_text())[1])["runs"]


def test_server_is_read_only_confined_to_directory_and_rejects_foreign_requests(tmp_path):
    outside = add_steps(
        create_run_directory(tmp_path / "outside", system_prompt="SECRET"), [1], reply="SECRET", SECRET=1
    )
    outside.write_json("summary.json", {"SECRET": 1})
    inner = add_steps(create_run_directory(tmp_path / "runs/inner"), [1], cut_share=1)
    links = tmp_path / "runs/links"
    links.mkdir()
    for file in outside.path.iterdir():
        (links / file.name).symlink_to(file)
    (tmp_path / "runs/linked-folder").symlink_to(outside.path)
    (inner.path / "eval_episodes.jsonl").symlink_to("episodes.jsonl")
    os.mkfifo(inner.path / "eval_metrics.jsonl")

    def get_modification_times():
        return {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}

    initial_times = get_modification_times()
    with start_viewer(tmp_path / "runs", "--json") as viewer:
        assert {run["name"] for run in json.loads(send_request(viewer, "/api/runs")[1])["runs"]} == {"inner", "links"}
        for route in ("run", "rows", "whole", "points"):
            status, text = send_request(viewer, f"/api/{route}?run=links")
            assert (status, "SECRET" in text) == (200, False)
            for name in ("../outside", "linked-folder", outside.path):
                assert send_request(viewer, f"/api/{route}?run={name}")[0] == 404
        assert "metrics.jsonl is not shown" in send_request(viewer, "/api/run?run=links")[1]
        assert "eval_metrics.jsonl is not shown" in send_request(viewer, "/api/run?run=inner")[1]
        assert "Reply 1.0.0" in send_request(viewer, "/api/rows?run=inner&log=held_out")[1]  # a symlink inside the root
        assert send_request(viewer, "/api/rows?run=inner&log=../../outside/episodes.jsonl")[0] == 404
        assert send_request(viewer, "/../outside/config.yaml")[0] == 404
        for query in ("first_step=x", "cursor=-1", "least_reward=nan", "outcome=odd", "unknown=1"):
            status, text = send_request(viewer, f"/api/rows?run=inner&{query}")
            assert (status, query.split("=")[0] in text) == (400, True)
        assert send_request(viewer, f"/api/rows?run=inner&cursor={10**30}")[0] == 200

        assert send_request(viewer, "/api/runs", Host="localhost:9000")[0] == 200  # through a tunnel
        assert send_request(viewer, "/", Sec_Fetch_Site="cross-site")[0] == 200  # by a link
        for foreign_headers in (
            {"Host": "other.test"},
            {"Origin": "http://other.test"},
            {"Sec_Fetch_Site": "same-site"},
        ):
            assert send_request(viewer, "/api/runs", **foreign_headers)[0] == 403
        for key in ("", "/" + "0" * 32, "/%C3%A9", urlsplit(viewer.url).path[:-2]):  # as another user would
            assert {send_request(viewer, path, key=key)[0] for path in ("/x", "/api/runs", "/api/rows?run=inner")} == {
                403
            }
        assert send_request(viewer, "")[0] == 302
        assert send_request(viewer, "/api/runs", "POST")[0] == 405
        listening = [
            connection
            for connection in psutil.Process(viewer.process.pid).net_connections()
            if connection.status == "LISTEN"
        ]
        assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]

        viewer.process.send_signal(signal.SIGINT)
        assert json.loads(viewer.process.communicate()[0])["url"] == viewer.url
        assert (viewer.process.returncode, "Traceback" in viewer.stderr_text) == (0, False)
    assert get_modification_times() == initial_times
    assert "SECRET" not in json.dumps(export_runs(tmp_path / "runs", tmp_path / "report.html"))


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root, to be another user")
def test_root_url_redirects_only_the_owning_user(tmp_path):
    with start_viewer(add_steps(create_run_directory(tmp_path / "run"), [1]).path) as viewer:
        with build_opener(ProxyHandler({})).open(f"http://{urlsplit(viewer.url).netloc}/") as response:
            assert (response.url, response.status) == (viewer.url, 200)
        os.seteuid(65534)
        try:
            assert send_request(viewer, "/", key="")[0] == 403
        finally:
            os.seteuid(0)


def test_browser_receives_one_time_url(tmp_path, monkeypatch):
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho "Opened $1 now" >&2\n')
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    with start_viewer(add_steps(create_run_directory(tmp_path / "run"), [1]).path, "--open") as viewer:
        one_time_url = viewer.wait_for_output(r"Opened (\S+) now")
        opener = build_opener(ProxyHandler({}))
        assert urlsplit(viewer.url).path.strip("/") not in one_time_url
        with opener.open(one_time_url) as response:
            assert (response.url, response.status) == (viewer.url, 200)
        assert send_request(viewer, urlsplit(one_time_url).path, key="")[0] == 403


def test_export_prints_escaped_findings_without_importing_torch(tmp_path):
    add_steps(create_run_directory(tmp_path / "runs/a\x1b[2J", max_new_tokens="\x1b]0;title\x07\n"), [1], cut_share=1)
    code = (
        "import sys; from rollforge.cli.main import main; main(); assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    flags = ["view", tmp_path / "runs", "--export", tmp_path / "report.html", "--json"]
    process = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True, check=True)
    (line,) = process.stderr.splitlines()
    assert line.startswith(r"a\x1b[2J: Most completions are truncated. 100% of")
    assert line.isprintable()
    assert [finding["metric"] for finding in json.loads(process.stdout)["findings"]] == ["cut_share"]


def test_invalid_arguments_print_one_line_error(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    metrics = add_steps(create_run_directory("run"), [1]).path / "metrics.jsonl"
    original_bytes = metrics.read_bytes()
    (tmp_path / "empty").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        for arguments, message in [
            ("absent", "absent is not a directory"),
            ("run/config.yaml", "is not a directory"),
            ("empty", "contains no run"),
            ("run --port 70000", "port (--port) is"),
            (f"run --port {occupied_socket.getsockname()[1]}", "Choose another port"),
            ("run --export absent/report.html", "not a writable directory"),
            ("run --export run", "is not a report"),
            ("run --export run/metrics.jsonl", "is not a report"),
        ]:
            assert main(["view", *arguments.split()]) == 2
            (line,) = capsys.readouterr().err.splitlines()
            assert message in line
    assert metrics.read_bytes() == original_bytes
    monkeypatch.setattr(runs, "MAX_DIRECTORIES", 2)
    assert main(["view", "."]) == 2
    assert "has over 2 directories" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("run.json", '{"format_version": 99}', "format version 99"),
        ("run.json", '{"format_version": 1}', "is damaged"),
        ("config.yaml", "- 3", "is damaged"),
        ("config.yaml", "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("summary.json", "[" * 100_000, "summary.json"),
        ("summary.json", " " * (17 << 20), "larger than the limit"),
        ("metrics.jsonl", '{"step": 1, "loss": NaN, "reward": 1e308}\n', "not drawn: loss (1), reward (1)"),
        ("metrics.jsonl", 'x\n{"loss": 1}\n{"step": 1, "loss": null, "q": [1]}\n', "left out: 2"),
    ],
    ids=lambda value: value[:24],
)
def test_corrupt_file_is_reported_and_episodes_are_still_exported(tmp_path, name, content, expected_error):
    (add_steps(create_run_directory(tmp_path / "run"), [1]).path / name).write_text(content)
    (run,) = export_runs(tmp_path, tmp_path / "report.html")
    assert expected_error in run["problems"][0]
    assert len(run["episodes"]["episodes"]["items"]) == 8


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "9" * 400, '"\\ud800"', "[1]"], ids=lambda value: value[:9])
def test_export_tolerates_invalid_values_in_summary_and_settings(tmp_path, value):
    run_directory = add_steps(create_run_directory(tmp_path / "run"), [1], q=1e9)
    names = ("step", "mean_reward", "failed_share", "cut_share", "mean_turns")
    (run_directory.path / "summary.json").write_text("{" + ", ".join(f'"{name}": {value}' for name in names) + "}")
    for algo in ("algo: cql\n", ""):
        (run_directory.path / "config.yaml").write_text(f"{algo}gamma: {value}\ntau: {value}\n{value}: 1\n")
        (run,) = export_runs(tmp_path, tmp_path / "report.html")
        assert (len(run["summary"]), len(run["findings"])) == (5, bool(algo))
        (run_directory.path / "metrics.jsonl").unlink(missing_ok=True)


def test_missing_config_is_reported(tmp_path):
    (add_steps(create_run_directory(tmp_path / "run"), [1]).path / "config.yaml").unlink()
    (run,) = export_runs(tmp_path, tmp_path / "report.html")
    assert "config.yaml is damaged or missing" in run["problems"][0]


def test_run_that_failed_while_loading_its_model_is_listed(job, tmp_path):
    (shutil.copytree(job["model"], tmp_path / "damaged") / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(rollforge.RollforgeError, match="damaged"):
        rollforge.train(**job | {"model": "damaged"})
    (run,) = export_runs(tmp_path / "run", tmp_path / "report.html")
    assert [finding["title"] for finding in run["findings"]] == ["The run ended with an error"]
    assert rollforge.train(**job | {"steps": 1})["steps"] == 1


def test_run_without_manifest_is_listed_while_locked(tmp_path):
    with RunDirectory(tmp_path / "run").acquire_lock():
        (run,) = export_runs(tmp_path / "run", tmp_path / "report.html")
    assert (run["curves"], run["problems"], run["is_finished"]) == ({}, [], False)


def test_plaintext_secrets_in_stored_run_are_redacted(tmp_path):
    secrets = {
        "passwd": "tangerine-41",
        "dsn": "postgres://app:mulberry-52@db/x",
        "headers": {"Cookie": "id=quince-63"},
    }
    run = create_run_directory(tmp_path / "run")
    with (run.path / "config.yaml").open("w") as config_file:
        json.dump({"env": "db.py:Db", "env_args": secrets, "samples": 2}, config_file)
    error = "OperationalError: login with tangerine-41 was refused"
    messages = [{"role": "tool", "content": error}, {"role": "assistant", "content": "Is it tangerine-41?"}]
    run.append_records(
        EPISODES, [make_episode(0, reward=None, error=error), make_episode(0, sample=1, messages=messages)]
    )
    run.write_json("summary.json", {"failed_share": 0.5, "failure_causes": {error: 1}})
    with start_viewer(run.path) as viewer:
        routes = ("rows?", "whole?", "whole?tokens=true&", "run?")
        outputs = [send_request(viewer, f"/api/{route}run=run")[1] for route in routes]
        viewer.wait_for_output("(Many episodes fail)")
        outputs.append(viewer.stderr_text)
    (report,) = export_runs(run.path, tmp_path / "report.html")
    for output in [*outputs, json.dumps(report)]:
        assert "login with (hidden) was refused" in output
        assert re.findall("tangerine|mulberry|quince", output) == []
    assert report["settings"]["env"] == "db.py:Db"
    assert "sequences" not in report["episodes"]["episodes"]["items"][1]


def test_unfinished_evaluation_has_findings_from_episodes(tmp_path):
    run_directory = RunDirectory(tmp_path)
    run_directory.write_metadata({"max_new_tokens": 5}, {})
    run_directory.append_records(EPISODES, [make_episode(0, stop_reason="length")] * 3 + [make_episode(0)])
    (run,) = export_runs(tmp_path, tmp_path / "report.html")
    assert [finding["evidence"][:3] for finding in run["findings"]] == ["75%"]


@pytest.mark.parametrize("is_training", [True, False])
def test_large_export_samples_complete_groups_evenly(tmp_path, monkeypatch, is_training):
    monkeypatch.setattr(export, "EPISODE_BYTES", 40_000)
    if is_training:
        run_directory = add_steps(create_run_directory(tmp_path), range(1, 201))
    else:  # an evaluation writes in completion order, so groups are interleaved
        (run_directory := RunDirectory(tmp_path)).write_metadata({}, {})
        order = sorted((group + 3 * sample, group, sample) for group in range(400) for sample in range(4))
        run_directory.append_records(
            EPISODES, [make_episode(0, group, sample, f"task-{group}") for _, group, sample in order]
        )
    export_runs(tmp_path, tmp_path / "report.html")
    (run,) = export_runs(tmp_path, tmp_path / "report.html")  # an earlier report is replaced
    log = run["episodes"]["episodes"]
    groups = Counter((episode["step"], episode["group"]) for episode in log["items"])
    assert (log["is_sample"], set(groups.values())) == (True, {4})
    assert len(json.dumps(log, separators=",:")) < 45_000
    group_indices = sorted(2 * (step - 1) + group if is_training else group for step, group in groups)
    assert (group_indices[0], group_indices[-1]) == (0, 399)
    assert max(later - earlier for earlier, later in pairwise(group_indices)) < 40
