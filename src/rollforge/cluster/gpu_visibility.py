"""Orders a group's ranks by node, and lets the ranks of a node see each other's GPUs.

Ray shows an actor only its own GPU, and NCCL then cannot use NVLink or peer-to-peer copies to reach the others.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rollforge.cluster.ray_liveness import ProcessLocation


def order_bundles_by_node(node_ids_by_bundle: Mapping[int, str]) -> list[int]:
    """Return the bundle indices, with those of one node consecutive and the fullest nodes first."""
    bundle_counts = Counter(node_ids_by_bundle.values())
    sort_keys = sorted((-bundle_counts[node_id], node_id, index) for index, node_id in node_ids_by_bundle.items())
    return [index for _, _, index in sort_keys]


def list_visible_gpus(locations: Sequence[ProcessLocation]) -> list[list[str]]:
    """Return for each of `locations` the GPU ids of all the processes on its node, in the same order for all."""
    gpu_ids_by_node = defaultdict[str, list[str]](list)
    for location in locations:
        gpu_ids_by_node[location.node_id] += location.gpu_ids
    return [gpu_ids_by_node[location.node_id] for location in locations]
