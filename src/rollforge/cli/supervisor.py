"""Runs a command in a forked process, and kills that if user code blocks it in a call that cannot be interrupted.

The command is then started again, so it resumes from its run directory and fails the episode that made the call.
"""

import ctypes
import faulthandler
import os
import select
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from rollforge.utils.call_table import NO_EPISODE, CallRecord, CallTable, set_call_table

_POLL_SECONDS = 0.5
_SIGNAL_DELIVERY_SECONDS = 0.02
_SUSPENSION_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # for a blocking call to return after a stop signal, and at least as long after its timeout
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_FORWARDED_SIGNALS = {*_STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_TRACEBACK_SIGNAL = signal.SIGRTMIN
_PR_SET_PDEATHSIG = 1


def fork_supervised_process() -> int | None:
    """Return None in the process that should run the command, and its exit code in the supervisor. Linux only."""
    signals = {
        signal_number for signal_number in _FORWARDED_SIGNALS if signal.getsignal(signal_number) != signal.SIG_IGN
    }
    signals |= {signal.SIGCHLD, signal.SIGALRM}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the exit status would be discarded
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    # `sigtimedwait` is no alternative: after a suspension it may return an uninitialized result.
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
    supervisor_pid = os.getpid()
    wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    blocked_episode_keys = frozenset[int]()
    while True:
        table = CallTable(blocked_episode_keys)
        if (pid := os.fork()) == 0:
            _initialize_child(supervisor_pid, table, wakeup_writer)
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
            return None
        child = _SupervisedProcess(pid, table, wakeup_reader)
        outcome = child.wait(signals)
        if isinstance(outcome, int):
            return _propagate_exit(outcome)
        print("\nThe environment's code is blocked in a call that cannot be interrupted.", file=sys.stderr)
        child.kill(outcome.thread_id)
        if child.is_stopping:
            print("Stopped. To resume a run, give the same command again.", file=sys.stderr)
            return 128 + signal.SIGINT
        if outcome.episode_key in (NO_EPISODE, *blocked_episode_keys):
            print(f"error: that call took longer than env_timeout, {outcome.timeout:g} s.", file=sys.stderr)
            return 1
        print(f"Its episode fails on env_timeout, {outcome.timeout:g} s. Restarting the command.", file=sys.stderr)
        blocked_episode_keys |= {outcome.episode_key}


def _initialize_child(supervisor_pid: int, table: CallTable, wakeup_writer: int) -> None:
    """Configure the forked process to exit with the supervisor, record its calls in `table` and report signals."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != supervisor_pid:  # it died before that took effect
        os._exit(1)
    set_call_table(table)
    os.register_at_fork(after_in_child=lambda: set_call_table(None))
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    if sys.stderr is not None:
        faulthandler.register(_TRACEBACK_SIGNAL, all_threads=False)
    threading.Thread(target=_propagate_suspension, args=[supervisor_pid], name="rollforge-suspend", daemon=True).start()


def _propagate_suspension(supervisor_pid: int) -> None:
    """Suspend this process when the process `supervisor_pid` is suspended, since SIGSTOP cannot be forwarded."""
    while True:
        time.sleep(_SUSPENSION_POLL_SECONDS)
        if _has_state(supervisor_pid, "T"):
            os.kill(os.getpid(), signal.SIGSTOP)


def _has_state(thread_id: int, state: str) -> bool:
    """Return whether the kernel reports `state` for the thread: R for running, or T for suspended."""
    with suppress(OSError):
        return f"State:\t{state}".encode() in Path(f"/proc/{thread_id}/status").read_bytes()
    return False


def _propagate_exit(exit_code: int) -> int:
    """Return `exit_code`. If it is negative, terminate this process with the signal `-exit_code` instead."""
    if exit_code < 0:
        if exit_code != -signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
        os.kill(os.getpid(), -exit_code)
        return 128 - exit_code  # process 1 of a container survives that
    return exit_code


class _SupervisedProcess:
    """The supervisor's handle on the forked process that runs the command."""

    def __init__(self, pid: int, table: CallTable, wakeup_reader: int) -> None:
        self.is_stopping = False
        self._pid = pid
        self._table = table
        self._wakeup_reader = wakeup_reader
        self._heartbeat = table.get_heartbeat()
        self._poll_counts = Counter[CallRecord]()  # unlike a clock, these stop while the job is suspended

    def wait(self, signals: set[signal.Signals]) -> int | CallRecord:
        """Forward `signals` until the process exits or is blocked. Return its exit code, or the blocking call."""
        while True:
            signal_number = signal.sigwait(signals)
            has_changed, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED)
            if has_changed and os.WIFSTOPPED(status):  # it was suspended with this process, which is running again
                os.kill(self._pid, signal.SIGCONT)
            elif has_changed:
                return os.waitstatus_to_exitcode(status)
            if signal_number == signal.SIGALRM:
                self._read_delivered_signals()
                if call := self._find_blocking_call():
                    return call
            elif signal_number != signal.SIGCHLD:
                self._forward_signal(signal_number)

    def kill(self, thread_id: int) -> None:
        """Print the stack of the thread `thread_id`, and then kill the process and its descendants."""
        import psutil

        with suppress(AttributeError):  # musl has no tgkill
            ctypes.CDLL(None).tgkill(self._pid, thread_id, int(_TRACEBACK_SIGNAL))
        time.sleep(_POLL_SECONDS)
        process = psutil.Process(self._pid)
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                member.kill()
        os.waitpid(self._pid, 0)

    def _forward_signal(self, signal_number: int) -> None:
        """Send `signal_number` to the process, unless it already received it as a member of the process group.

        A duplicate SIGINT would abort its cleanup.
        """
        if signal_number in _STOP_SIGNALS and not self.is_stopping:
            self.is_stopping = True
            self._poll_counts.clear()
        time.sleep(_SIGNAL_DELIVERY_SECONDS)
        if signal_number not in self._read_delivered_signals():
            os.kill(self._pid, signal_number)
            select.select([self._wakeup_reader], [], [], _SIGNAL_DELIVERY_SECONDS)
            self._read_delivered_signals()

    def _read_delivered_signals(self) -> bytes:
        """Return the numbers of the signals that the process has received since the last call."""
        try:
            return os.read(self._wakeup_reader, 1 << 16)
        except BlockingIOError:
            return b""

    def _find_blocking_call(self) -> CallRecord | None:
        """Return the call that exceeded its blocking limit, on the main thread or by holding the GIL, or None."""
        heartbeat = self._table.get_heartbeat()
        is_gil_held = heartbeat == self._heartbeat
        self._heartbeat = heartbeat
        calls = [call for call in self._table.list_calls() if is_gil_held or call.thread_id == self._pid]
        self._poll_counts = Counter({call: self._poll_counts[call] + 1 for call in calls})
        if not any(self._poll_counts[call] * _POLL_SECONDS > self._get_max_seconds(call) for call in calls):
            return None
        # Threads that only wait for the GIL are asleep.
        return max(calls, key=lambda call: (_has_state(call.thread_id, "R"), call.thread_id == self._pid, call.call_id))

    def _get_max_seconds(self, call: CallRecord) -> float:
        """Return how long `call` may block before the process is killed."""
        if self.is_stopping and not call.is_cleanup:
            return _GRACE_SECONDS
        return call.timeout + max(call.timeout, _GRACE_SECONDS)  # a restart costs more than waiting a little longer
