"""The order of ranks over nodes, and the GPUs that each rank sees."""

from rollforge.cluster.gpu_visibility import list_visible_gpus, order_bundles_by_node
from rollforge.cluster.ray_liveness import ProcessLocation


def test_bundles_of_one_node_are_consecutive():
    assert order_bundles_by_node({0: "b", 1: "a", 2: "b", 3: "c", 4: "c", 5: "b"}) == [0, 2, 5, 3, 4, 1]


def test_rank_sees_gpus_of_all_ranks_on_its_node():
    assigned = [("a", ["4"]), ("a", ["6"]), ("b", ["0", "1"]), ("b", ["3", "2"])]
    locations = [ProcessLocation(node_id, "127.0.0.1", 1, gpu_ids) for node_id, gpu_ids in assigned]
    assert list_visible_gpus(locations) == [["4", "6"]] * 2 + [["0", "1", "3", "2"]] * 2
