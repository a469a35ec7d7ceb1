"""Detects an unresponsive environment server. A slow or busy server still responds to the liveness probe."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache

import aiohttp

from rollforge.utils.aio import cancel_tasks
from rollforge.utils.log import log_info, log_warning

LIVENESS_PATH = "/livez"
# An ALPN protocol name, by which a server with a blocked event loop recognizes a probe before the TLS handshake.
PROBE_PROTOCOL = "rollforge-liveness"
_PROBE_INTERVAL_SECONDS = 3.0
_PROBE_TIMEOUT_SECONDS = 15
_PEER_TIMEOUT_SECONDS = 4
_GATEWAY_ERRORS = (502, 504)


class LivenessMonitor:
    """Probes one server while its requests get no response, and cancels them once failover is possible."""

    def __init__(self, url: str, pool: Sequence["LivenessMonitor"]) -> None:
        self.url = url
        self.is_frozen = False  # set only if another server was healthy at the time
        self.last_response_time = 0.0
        self.probes_can_block = True  # whether a slow request can delay the probe, as on a NeMo Gym server
        self._in_flight: set[asyncio.Timeout] = set()
        self._pool = pool
        self._timeout = _PROBE_TIMEOUT_SECONDS
        self._task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def track_request(self) -> AsyncIterator[None]:
        """Monitor the server during a request. Raise TimeoutError if it is marked unresponsive before or during it."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_probe_loop())
        if self.is_frozen:
            raise TimeoutError
        async with asyncio.timeout(None) as timeout:
            self._in_flight.add(timeout)
            try:
                yield
            finally:
                self._in_flight.discard(timeout)

    async def _run_probe_loop(self) -> None:
        """Probe after each interval without a response, while the server has in-flight requests or is unresponsive."""
        while True:
            start_time = time.monotonic()
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            if not (self._in_flight or self.is_frozen):
                return
            if not self._has_response_since_time(start_time):
                await self._check_liveness()

    async def _check_liveness(self) -> None:
        """Return when the server responds. After the timeout, fail over as soon as another server is healthy."""
        start_time = time.monotonic()
        has_timed_out = self.is_frozen
        unresponsive_seconds = 0
        probe = asyncio.create_task(_wait_for_probe_response(self.url))
        try:
            # Count one-second waits instead of wall time, to exclude periods when this process was busy.
            while not (await asyncio.wait([probe], timeout=1))[0] and not self._has_response_since_time(start_time):
                unresponsive_seconds += 1
                if unresponsive_seconds >= self._timeout and self._in_flight:
                    await self._start_failover(unresponsive_seconds, is_first_attempt=not has_timed_out)
                    has_timed_out = True
        finally:
            await cancel_tasks([probe])
        self.is_frozen = False
        if has_timed_out:
            log_info(f"The environment server {self.url} is responding again.")
            if self.probes_can_block:  # it may only have been slow, so do not abandon such requests again
                for monitor in self._pool:
                    monitor._timeout = max(
                        monitor._timeout, 2 * (unresponsive_seconds + 2 * int(_PROBE_INTERVAL_SECONDS))
                    )

    async def _start_failover(self, unresponsive_seconds: int, is_first_attempt: bool) -> None:
        """Mark the server as unresponsive and cancel its in-flight requests, if another server is healthy."""
        message = f"The environment server {self.url} has not answered {LIVENESS_PATH} for {unresponsive_seconds} s."
        if peer_url := await self._find_healthy_peer():
            log_warning(f"{message} Its episodes fail over to {peer_url}.")
            self.is_frozen = True
            while self._in_flight:
                self._in_flight.pop().reschedule(0)
        elif is_first_attempt:
            log_warning(f"{message} No other server is healthy, so its episodes keep waiting.")

    async def _find_healthy_peer(self) -> str | None:
        """Return the URL of the first other server that responds to a probe, or None if none responds in time."""
        peer_urls = [peer.url for peer in self._pool if peer is not self and not peer.is_frozen]
        if not peer_urls:
            return None
        probes = [asyncio.create_task(_wait_for_probe_response(url)) for url in peer_urls]
        try:
            done, _ = await asyncio.wait(probes, timeout=_PEER_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result() if done else None
        finally:
            await cancel_tasks(probes)

    def _has_response_since_time(self, start_time: float) -> bool:
        return self.last_response_time > start_time


async def _wait_for_probe_response(url: str) -> str:
    """Return `url` once the server responds to a probe with any HTTP status. Each probe opens a new connection."""
    connector = aiohttp.TCPConnector(force_close=True, ssl=_create_probe_context() if url.startswith("https") else True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=10)) as session:
        while True:
            try:
                async with session.get(url + LIVENESS_PATH, allow_redirects=False) as response:
                    if response.status not in _GATEWAY_ERRORS:
                        return url
            except (aiohttp.ClientError, OSError):
                pass
            await asyncio.sleep(1)


@cache
def _create_probe_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1", PROBE_PROTOCOL])
    return context
