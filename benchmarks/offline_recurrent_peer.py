"""Times RLlib's recurrent behavior cloning, in RLlib's interpreter. Prints updates per second as JSON.

Usage: offline_recurrent_peer.py LOG.npz UPDATES SEQUENCES_PER_UPDATE
Run it in a loopback-only network namespace, since Ray queries cloud metadata endpoints at start-up by default.
"""

import json
import os
import sys
import tempfile
import time

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import gymnasium
import numpy as np
import pyarrow as pa
import ray
from pyarrow import parquet
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.utils.compression import pack

SEQUENCE_LENGTH = 16
CACHED_STEPS_PER_EPISODE = 400


class CachingPreLearner(OfflinePreLearner):
    """Samples more sequences than the batch size asks for, so that the cached data set rarely restarts."""

    def _postprocess_and_sample(self, episodes):
        self.episode_buffer.add(self._validate_episodes(episodes))
        return self.episode_buffer.sample(
            num_items=CACHED_STEPS_PER_EPISODE * len(episodes),
            batch_length_T=SEQUENCE_LENGTH,
            n_step=1,
            sample_episodes=True,
            to_numpy=True,
            lookback=self.config.episode_lookback_horizon,
        )


def write_sample_batches(columns, path):
    """Write one SampleBatch for each episode."""
    boundaries = np.flatnonzero(np.diff(columns["episode"])) + 1
    episodes = {name: np.split(values, boundaries) for name, values in columns.items()}
    table = {
        "obs": list(map(pack, episodes["obs"])),
        "actions": list(map(pack, episodes["action"])),
        "rewards": episodes["reward"],
        "eps_id": episodes["episode"],
    }
    parquet.write_table(pa.table(table), path)


def time_updates(path, update_count, sequence_count):
    """Return the updates per second with materialized batches, which is RLlib's fastest configuration."""
    ray.init(num_cpus=8, include_dashboard=False)
    columns = dict(np.load(path))
    model_config = DefaultModelConfig(
        use_lstm=True,
        lstm_cell_size=128,
        max_seq_len=SEQUENCE_LENGTH,
        fcnet_hiddens=[8],  # it precedes the LSTM, where Rollforge has no layer
        head_fcnet_hiddens=[256, 256],
    )
    with tempfile.TemporaryDirectory() as directory:
        write_sample_batches(columns, f"{directory}/log.parquet")
        config = (
            BCConfig()
            .environment(
                observation_space=gymnasium.spaces.Box(-1, 1, columns["obs"].shape[1:]),
                action_space=gymnasium.spaces.Box(-2, 2, (1,)),
            )
            .rl_module(model_config=model_config)
            .training(train_batch_size_per_learner=sequence_count)  # a cached row is one sequence
            .offline_data(
                input_=[directory],
                input_read_sample_batches=True,
                input_compress_columns=["obs", "actions"],
                prelearner_class=CachingPreLearner,
                prelearner_buffer_kwargs={"capacity": len(columns["reward"])},
                dataset_num_iters_per_learner=update_count // 2,
                materialize_mapped_data=True,
            )
        )
        algorithm = config.build_algo()
        shapes = []
        hook = algorithm.learner_group._learner.module["default_policy"]._encoder.register_forward_pre_hook(
            lambda _, inputs: shapes.append(tuple(inputs[0]["obs"].shape[:2]))
        )
        algorithm.train()
        shapes.clear()
        start_time = time.perf_counter()
        algorithm.train()
        algorithm.train()
        seconds = time.perf_counter() - start_time
        hook.remove()
    # An epoch's last batch may be smaller, so the rate is derived from the transitions that the network received.
    assert max(shapes) == (sequence_count, SEQUENCE_LENGTH), max(shapes)
    return sum(count for count, _ in shapes) / sequence_count / seconds


print(json.dumps(time_updates(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))), flush=True)
