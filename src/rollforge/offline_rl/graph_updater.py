"""Replays a whole control update as one CUDA graph: every phase, its optimizer step and the moving averages."""

from collections.abc import Callable

import torch

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.cuda_graph import CudaGraphPool, GraphCaptureError
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.learner.learner import Learner
from rollforge.learner.objective import MetricSums
from rollforge.offline_rl.algorithms.base import ControlObjective, Schedule
from rollforge.offline_rl.replay_buffer import ReplayBuffer
from rollforge.offline_rl.static_inputs import StaticInputs
from rollforge.utils.log import log_info, log_warning

type Update = Callable[[], MetricSums]


class GraphUpdater:
    """Runs a single learner's updates from static inputs, with one graph per stage for logged and unlogged steps.

    `capture` has the contract of `CudaGraphPool.capture_lazily`: warm-up calls are real updates, so none is extra.
    """

    def __init__(
        self,
        learner: Learner,
        objective: ControlObjective,
        replay_buffer: ReplayBuffer,
        settings: ControlTrainSettings,
        capture: Callable[[Update], Update],
    ) -> None:
        self._learner = learner
        self._objective = objective
        self._quiet = settings.quiet
        self._capture: Callable[[Update], Update] | None = capture
        self._graphs: dict[tuple[int, bool], Update] = {}
        step_count = Schedule(float)
        self._inputs = StaticInputs(replay_buffer, [step_count, *objective.schedules], settings)
        assert step_count.static_value is not None
        for optimizer in learner.optimizers:
            optimizer.prepare_for_capture(step_count.static_value)

    def run_updates(self, update_count: int) -> MetricSums:
        """Enqueue the next `update_count` updates, and return the last one's metrics, valid until the next call."""
        last_step = self._learner.updates_begun + update_count
        for step in range(self._learner.updates_begun + 1, last_step + 1):
            self._inputs.load_step(step)
            self._learner.updates_begun = step
            metrics = self._replay_update(step, is_logged=step == last_step)
        return metrics

    def _replay_update(self, step: int, is_logged: bool) -> MetricSums:
        self._inputs.batch.is_logged = is_logged
        if self._capture is None:
            return self._run_update()
        key = (self._objective.get_stage(step), is_logged)
        if key not in self._graphs:
            self._graphs[key] = self._capture(self._run_update)
        try:
            return self._graphs[key]()
        except GraphCaptureError as error:
            log_warning(f"Updates run without CUDA graphs, which is slower. {error}", quiet=self._quiet)
            self._capture = None
            return self._run_update()

    def _run_update(self) -> MetricSums:
        batch = self._inputs.batch
        self._learner.updates_begun = batch.step - 1
        with torch.inference_mode(False):  # also enables gradients, whatever the caller's mode
            return self._learner.run_update(batch)


def create_graph_updater(
    learner: Learner,
    objective: ControlObjective,
    replay_buffer: ReplayBuffer,
    settings: ControlTrainSettings,
    process_group: ProcessGroupContext,
) -> GraphUpdater | None:
    """Return a `GraphUpdater` for a single learner on CUDA, or None if updates must run eagerly."""
    if process_group.device.is_cpu or process_group.world_size > 1:
        return None
    if settings.encoder is not None:
        log_info("Updates run without CUDA graphs, which would skip the Python code of encoder.", quiet=settings.quiet)
        return None
    if settings.recurrent:
        log_info("Updates run without CUDA graphs, because recurrent batches vary in shape.", quiet=settings.quiet)
        return None
    try:
        from rollforge.offline_rl.models.fused_mlp import fuse_mlps

        fuse_mlps(objective.networks.values())
    except Exception as error:  # Triton is missing, has no C compiler, or does not support the device
        log_warning(
            f"Updates run without fused MLP kernels, which is slower. {type(error).__name__}: {error}",
            quiet=settings.quiet,
        )
    pool = CudaGraphPool(process_group.device.torch_device)
    return GraphUpdater(learner, objective, replay_buffer, settings, pool.capture_lazily)
