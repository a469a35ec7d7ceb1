"""The detection of other processes on this process's cores, and the idle team that stops OpenMP's spin-waits."""

import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from rollforge.distributed import openmp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")


@pytest.mark.parametrize(
    ("core_loads", "process_load", "spare_core_count", "run_queue_fraction", "expected"),
    [
        ([1, 1, 0], 2, 0, 0.5, False),
        ([1, 1, 0], 1.3, 0, 0.5, True),
        ([1, 1, 0], 1.3, 0, 0.02, False),  # the other process has a low priority
        ([1, 1, 0], 1, 1, 0.5, False),
        ([1, 0, 1], 1, 0, 0.5, False),  # the other process runs outside this one's affinity
    ],
)
def test_contention_needs_other_processes_to_delay_a_thread(
    monkeypatch, tmp_path, core_loads, process_load, spare_core_count, run_queue_fraction, expected
):
    sleeps = [100.0]
    (tmp_path / "7").mkdir()

    def advance_clock(seconds):
        sleeps.append(seconds)
        (tmp_path / "7" / "schedstat").write_text(f"1 {round(1e9 * run_queue_fraction * sum(sleeps))} 1")

    clock = SimpleNamespace(
        sleep=advance_clock, monotonic=lambda: sum(sleeps), process_time=lambda: process_load * sum(sleeps)
    )

    def get_cpu_times(percpu):
        return [SimpleNamespace(user=load * sum(sleeps), nice=0, system=0) for load in core_loads]

    monkeypatch.setattr(openmp, "_THREADS_DIRECTORY", tmp_path)
    monkeypatch.setattr(openmp, "time", clock)
    monkeypatch.setattr(openmp, "psutil", SimpleNamespace(cpu_times=get_cpu_times))
    assert openmp.detect_contention({0, 1}, spare_core_count) == expected


def test_idle_team_has_one_worker_more_than_the_spare_cores():
    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    new_thread_ids = set()

    def record_new_threads():
        new_thread_ids.update(get_thread_ids() - initial_thread_ids - {threading.get_native_id()})
        return False

    initial_thread_ids = get_thread_ids()
    owner = threading.Thread(target=openmp.hold_idle_team, args=(record_new_threads, 2))
    owner.start()
    owner.join()
    assert len(new_thread_ids) == 3
