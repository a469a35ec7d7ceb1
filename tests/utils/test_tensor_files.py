import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from rollforge.utils.tensor_files import sort_metadata


def test_sorted_files_are_identical_and_keep_their_contents(tmp_path):
    weight = np.arange(6, dtype=np.float32)
    metadata = {"format": "pt", "base_model": 'C:\\modèles\\"模型"\n', **{f"key{index}": "x" for index in range(6)}}
    paths = [tmp_path / f"{index}.safetensors" for index in range(4)]
    for path in paths:
        save_file({"weight": weight}, path, metadata=metadata)
        sort_metadata(path)
    assert len({path.read_bytes() for path in paths}) == 1
    with safe_open(paths[0], framework="numpy") as file:
        assert file.metadata() == metadata
        np.testing.assert_array_equal(file.get_tensor("weight"), weight)
