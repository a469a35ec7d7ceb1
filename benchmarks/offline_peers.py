"""Times d3rlpy or RLlib on a Pendulum dataset, in that library's interpreter. Prints updates per second as JSON.

Usage: offline_peers.py d3rlpy|rllib ALGO LOG.npz UPDATES [LEARNERS]
Run RLlib in a loopback-only network namespace, since Ray queries cloud metadata endpoints at start-up by default.
"""

import json
import os
import sys
import tempfile
import time

import numpy as np

peer, algo, path = sys.argv[1:4]
updates = int(sys.argv[4])
learners = int(sys.argv[5]) if len(sys.argv) > 5 else 0
columns_by_name = dict(np.load(path))


def time_d3rlpy():
    """Return d3rlpy's updates per second."""
    import d3rlpy

    arrays = (columns_by_name[name] for name in ("obs", "action", "reward", "terminated", "truncated"))
    dataset = d3rlpy.dataset.MDPDataset(*arrays)
    configs = {"bc": d3rlpy.algos.BCConfig, "iql": d3rlpy.algos.IQLConfig, "cql": d3rlpy.algos.CQLConfig}
    # Its Lagrangian, which is off in Rollforge, would score every candidate action a second time.
    extra_settings = {"cql": {"alpha_learning_rate": 0.0}, "bc": {"policy_type": "stochastic"}}.get(algo, {})
    model = configs[algo](batch_size=256, **extra_settings).create()
    times = []
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    model.fit(dataset, updates, updates, callback=lambda *_: times.append(time.perf_counter()), **quiet)
    return (len(times) - 1) / (times[-1] - times[0])


def time_rllib():
    """Return RLlib's updates per second with materialized batches, which is its fastest configuration."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import gymnasium
    import pyarrow as pa
    import ray
    from pyarrow import parquet
    from ray.rllib.algorithms.bc import BCConfig
    from ray.rllib.algorithms.marwil import MARWILConfig

    ray.init(num_cpus=8, include_dashboard=False)
    names = {"obs": "obs", "new_obs": "next_obs", "actions": "action", "rewards": "reward"}
    names |= {"terminateds": "terminated", "truncateds": "truncated"}
    columns = {name: columns_by_name[source_name].tolist() for name, source_name in names.items()} | {
        "eps_id": columns_by_name["episode"].astype(str)
    }
    with tempfile.TemporaryDirectory() as directory:
        parquet.write_table(pa.table(columns), f"{directory}/log.parquet")
        env = gymnasium.make("Pendulum-v1")
        config = (
            {"bc": BCConfig, "marwil": MARWILConfig}[algo]()
            .environment(observation_space=env.observation_space, action_space=env.action_space)
            .learners(num_learners=learners)
            .training(train_batch_size_per_learner=256)
            .offline_data(input_=[directory], dataset_num_iters_per_learner=updates // 2, materialize_mapped_data=True)
        )
        model = config.build_algo()
        model.train()
        start_time = time.perf_counter()
        model.train()
        model.train()
        return updates / (time.perf_counter() - start_time)


print(json.dumps({"d3rlpy": time_d3rlpy, "rllib": time_rllib}[peer]()), flush=True)
