"""The start time and command overhead of `Sandbox`, many sandboxes at once, and what many episodes leave behind.

The command exits with code 1 if a process, file descriptor, mount or temporary file leaks.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rollforge import Sandbox

MEBIBYTE = 1 << 20


def measure_milliseconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start_time)


def print_latencies(label, latencies):
    percentile_95 = statistics.quantiles(latencies, n=20)[-1]
    print(f"{label}: median {statistics.median(latencies):.2f} ms, 95th percentile {percentile_95:.2f} ms")


def measure_latencies(sandbox_arguments, repeat_count):
    latencies = {}
    for _ in range(repeat_count):
        sandbox = Sandbox(**sandbox_arguments)
        operations = {
            "start and first command": (sandbox.exec, "true"),
            "shell builtin": (sandbox.exec, "true"),
            "/bin/cat": (sandbox.exec, "/bin/cat"),
            "/bin/cat without a sandbox": (subprocess.run, ["/bin/cat", "/dev/null"]),
            "write_file": (sandbox.write_file, "file", "text"),
            "read_file": (sandbox.read_file, "file"),
            "restart": (sandbox.restart,),
            "close": (sandbox.close,),
        }
        for label, call in operations.items():
            latencies.setdefault(label, []).append(measure_milliseconds(*call))
    for label, values in latencies.items():
        print_latencies(label, values)


async def measure_concurrency(sandbox_arguments, sandbox_count):
    start_time = time.perf_counter()
    sandboxes = [Sandbox(**sandbox_arguments) for _ in range(sandbox_count)]
    await asyncio.gather(*(sandbox.exec_async(f"index={index}") for index, sandbox in enumerate(sandboxes)))
    start_seconds = time.perf_counter() - start_time
    results = await asyncio.gather(*(sandbox.exec_async("echo $index") for sandbox in sandboxes))
    assert [int(result.output) for result in results] == list(range(sandbox_count))
    processes = psutil.Process().children(recursive=True)
    memory_bytes = sum(process.memory_full_info().pss for process in processes)
    for process in processes:
        process.cpu_percent()
    await asyncio.sleep(3)
    idle_percent = sum(process.cpu_percent() for process in processes)
    print(
        f"{sandbox_count} at once: started in {start_seconds:.1f} s, {memory_bytes / sandbox_count / MEBIBYTE:.1f} MiB "
        f"each, {idle_percent:.0f}% of a core while idle, {psutil.Process().num_threads()} threads in this process"
    )
    await asyncio.gather(*(sandbox.close_async() for sandbox in sandboxes))


async def run_episodes(sandbox_arguments, episode_count, concurrency):
    """Run episodes that each leave a file and a background job behind."""
    indices = iter(range(episode_count))

    async def run_worker():
        for index in indices:
            async with Sandbox(**sandbox_arguments) as sandbox:
                await sandbox.exec_async(f"printf %100000d {index} > file; sleep 600 &")
                assert int((await sandbox.exec_async("read -r value < file; echo $value")).output) == index

    start_time = time.perf_counter()
    await asyncio.gather(*(run_worker() for _ in range(concurrency)))
    print(f"{episode_count} episodes: {episode_count / (time.perf_counter() - start_time):.1f} per second")


def count_resources():
    process = psutil.Process()
    return {
        "child processes": len(process.children(recursive=True)),
        "background jobs": sum(job.info["cmdline"] == ["sleep", "600"] for job in psutil.process_iter(["cmdline"])),
        "file descriptors": process.num_fds(),
        "mounts": len(psutil.disk_partitions(all=True)),
        "temporary files": sum(1 for _ in Path(tempfile.gettempdir()).rglob("*")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image")
    parser.add_argument("--provider")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--sandboxes", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=10_000)
    options = parser.parse_args()
    sandbox_arguments = {"image": options.image, "provider": options.provider}
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        with Sandbox(**sandbox_arguments) as sandbox:
            print(f"first sandbox of the process: {measure_milliseconds(sandbox.exec, 'true'):.0f} ms")
        initial_counts = count_resources()
        initial_shared_bytes = psutil.virtual_memory().shared
        if options.repeats:
            measure_latencies(sandbox_arguments, options.repeats)
        if options.sandboxes:
            asyncio.run(measure_concurrency(sandbox_arguments, options.sandboxes))
        if options.episodes:
            asyncio.run(run_episodes(sandbox_arguments, options.episodes, concurrency=8))
        leaks = {name: count - initial_counts[name] for name, count in count_resources().items()}
    shared_mebibytes = (psutil.virtual_memory().shared - initial_shared_bytes) / MEBIBYTE
    print(f"leaked: {leaks}; the machine's tmpfs use changed by {shared_mebibytes:+.1f} MiB")
    sys.exit(any(count > 0 for count in leaks.values()))


if __name__ == "__main__":
    main()
