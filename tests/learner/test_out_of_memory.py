"""An update that runs out of memory is retried with smaller micro-batches, and must equal the undisturbed update."""

import pytest
import torch
from support.kernels import requires_gpu
from support.memory_failures import assert_same_update, inject_failures, make_local_batches, make_worker, run_update
from support.tiny_models import VOCABULARY_SIZE, save_tiny_model

from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import RecoverableError
from rollforge.models.micro_batches import choose_limits


@pytest.mark.parametrize(
    ("module_name", "call_indices", "in_backward"),
    [
        ("model.norm", {0}, False),  # before any gradient
        ("model.norm", {4, 9}, False),  # after a whole group, twice
        ("model.layers.0.input_layernorm", {0}, True),  # in a shared prefix, after its suffixes
        ("model.layers.0.input_layernorm", {2}, True),  # after the later layers' gradients
        ("lm_head", {3}, False),
        ("lm_head", {3}, True),
    ],
)
def test_retried_update_equals_undisturbed_update(tiny_model, module_name, call_indices, in_backward):
    (local_batch,) = make_local_batches()
    worker = make_worker(tiny_model)
    inject_failures(worker.model.network.get_submodule(module_name), call_indices, in_backward)
    assert_same_update(run_update(worker, local_batch), run_update(make_worker(tiny_model), local_batch))
    assert worker.model.token_limits == {True: 50 if len(call_indices) == 1 else 32}


def test_scoring_without_gradients_and_later_phase_are_retried(tiny_model):
    (local_batch,) = make_local_batches()
    worker = make_worker(tiny_model, algo="ppo", kl=0.1)
    for model in (worker.model, worker.objective.reference):
        inject_failures(model.network.model.norm, {2})
    expected = run_update(make_worker(tiny_model, algo="ppo", kl=0.1), local_batch)
    assert_same_update(run_update(worker, local_batch), expected)
    assert (worker.model.token_limits, worker.objective.reference.token_limits) == ({True: 50}, {False: 50})


@pytest.mark.parametrize("activation_checkpointing", [None, False])
def test_sequence_that_cannot_be_split_needs_activation_checkpointing(tiny_model, activation_checkpointing):
    (local_batch,) = make_local_batches(group_count=1, prompt_length=2, completion_length=80)
    worker = make_worker(tiny_model, activation_checkpointing=activation_checkpointing)
    first_layer = worker.model.network.model.layers[0]

    def fail_unless_checkpointed(*_):
        if "forward" not in vars(first_layer):
            raise torch.OutOfMemoryError("injected")

    first_layer.register_forward_pre_hook(fail_unless_checkpointed)
    if activation_checkpointing is False:
        with pytest.raises(RecoverableError, match=r"Step 1 ran out of memory.*--activation-checkpointing"):
            run_update(worker, local_batch)
    else:
        assert_same_update(run_update(worker, local_batch), run_update(make_worker(tiny_model), local_batch))


@pytest.mark.parametrize(
    ("fitting_tokens", "max_tokens", "max_stored_tokens"),
    [(140_000, 32_768, 131_072), (13_000, 12_288, 12_288), (16_000, 12_288, 12_288), (600, 1024, 512)],
)
def test_cuda_limits_follow_free_memory(tiny_model, monkeypatch, fitting_tokens, max_tokens, max_stored_tokens):
    model = make_worker(tiny_model).model
    model.device = Device(torch.device("cuda"), "bfloat16")
    free_bytes = fitting_tokens * model.activation_bytes_per_token / 0.6
    monkeypatch.setattr(Device, "get_free_bytes", lambda _: free_bytes)
    limits = choose_limits(model, None, None, has_gradients=True, has_reducer=False, retains_chunks=False)
    assert (limits.max_tokens, limits.max_stored_tokens) == (max_tokens, max_stored_tokens)
    assert limits.rows_per_chunk * VOCABULARY_SIZE * 8 < free_bytes / 4


@requires_gpu
@pytest.mark.gpu_suite
def test_update_survives_real_memory_limit(tmp_path):
    model_directory = save_tiny_model(tmp_path, "llama", intermediate_size=4096)
    process_group = ProcessGroupContext(Device.select("cuda"))
    (local_batch,) = make_local_batches(group_count=32, completion_length=200)
    worker, undisturbed_worker = (
        make_worker(model_directory, process_group, micro_batch_tokens=None) for _ in range(2)
    )
    torch.cuda.reset_peak_memory_stats()
    expected = run_update(undisturbed_worker, local_batch)
    working_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + working_bytes // 4
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        actual = run_update(worker, local_batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert worker.model.token_limits[True] <= 16_384
    assert_same_update(actual, expected, tolerance=0.05)
