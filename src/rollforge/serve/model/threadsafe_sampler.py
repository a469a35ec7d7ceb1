"""Lets the HTTP thread call a sampler that runs on another thread's event loop."""

import asyncio
from dataclasses import dataclass

from rollforge.rollout.token_policy import Sampler
from rollforge.types import CompletionOutput, SampleRequest
from rollforge.utils.aio import run_on_loop


@dataclass(frozen=True)
class ThreadSafeSampler:
    """Wraps `sampler`, which runs on `loop`, so that it can be awaited from any thread."""

    sampler: Sampler
    loop: asyncio.AbstractEventLoop

    @classmethod
    async def from_running_loop(cls, sampler: Sampler) -> "ThreadSafeSampler":
        """Return a wrapper that runs `sampler` on the current event loop."""
        return cls(sampler, asyncio.get_running_loop())

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Sample a completion on `loop`, and return it."""
        return await run_on_loop(self.sampler.sample_completion(request), self.loop)
