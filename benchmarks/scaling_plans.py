"""Prints the table of H100 plans in docs/scaling.md. It is arithmetic on the models' shapes, and measures nothing."""

import torch
from transformers import Qwen3Config, Qwen3MoeConfig

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.models.memory_estimate import RankSizes
from rollforge.models.network_reader import build_meta_network
from rollforge.training.memory_plan import format_changed_flags, plan_memory

H100 = Device(torch.device("cuda"), "bfloat16")
H100_BYTES = 80 * 10**9
QWEN3 = {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": False}
CONFIGS = {
    "8B": Qwen3Config(
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        **QWEN3,
    ),
    "32B": Qwen3Config(
        hidden_size=5120,
        intermediate_size=25600,
        num_hidden_layers=64,
        num_attention_heads=64,
        num_key_value_heads=8,
        **QWEN3,
    ),
    "30B-A3B": Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        **QWEN3,
    ),
}
PLANS = [  # model, learners, dedicated samplers, GPUs per vLLM server, other settings
    ("8B", 8, 0, 2, {"tensor_parallel": 4}),
    ("8B", 8, 8, 1, {"tensor_parallel": 4}),
    ("8B", 32, 32, 1, {"tensor_parallel": 4, "model_replicas": 4}),
    ("32B", 8, 0, 4, {"tensor_parallel": 4, "lora_rank": 32}),
    ("32B", 8, 0, 8, {"tensor_parallel": 8, "offload": True}),
    ("32B", 16, 16, 4, {"tensor_parallel": 8, "offload": True}),
    ("32B", 32, 32, 4, {"tensor_parallel": 8}),
    ("30B-A3B", 8, 0, 4, {"expert_parallel": 8, "offload": True}),
    ("30B-A3B", 16, 16, 2, {"expert_parallel": 8, "gather": "layer"}),
    ("30B-A3B", 32, 32, 2, {"expert_parallel": 8, "tensor_parallel": 4}),
]


def estimate_fsdp_bytes(network, settings, by_layer):
    """Return the bytes that a learner receives in all-gathers and reduce-scatters: per step, or per micro-batch."""
    sizes = RankSizes.from_network(network, settings.mesh_shape)
    remote_parameters = sizes.sliced - sizes.sharded
    if settings.lora_rank:
        return 2 * remote_parameters * (2 if by_layer else 1)
    return 4 * remote_parameters * (3 if by_layer else 2)


def main():
    networks = {name: build_meta_network(config) for name, config in CONFIGS.items()}
    defaults = TrainSettings(model="m", env="e")
    print({name: f"{network.num_parameters():,}" for name, network in networks.items()})
    print("| Model | GPUs | Flags | State | Activations | Sampling | Host | FSDP2 traffic |")
    print("| --- " * 8 + "|")
    for name, learners, samplers, server_gpus, mesh in PLANS:
        overrides = {"learners": learners, "gather": "step", **mesh}
        overrides |= {"samplers": samplers, "sampler_tensor_parallel": server_gpus}
        settings = TrainSettings(model="m", env="e", sampler="vllm", **overrides).resolve_for_algorithm("grpo")
        plan = plan_memory({"policy": networks[name]}, settings, H100, H100_BYTES)
        traffic = estimate_fsdp_bytes(networks[name], settings, plan.by_layer) / 2**30
        cells = [
            name,
            settings.learners + settings.samplers,
            f"`{format_changed_flags(defaults, overrides)}`",
            f"{plan.memory.state / 2**30:.0f}",
            f"{plan.activations / 2**30:.0f}{', checkpointed' if plan.recomputes else ''}",
            *(f"{size / 2**30:.0f}" if size else "" for size in (plan.memory.sampling, plan.memory.host)),
            f"{traffic:.0f} per {'micro-batch' if plan.by_layer else 'step'}",
        ]
        print("|", " | ".join(map(str, cells)), "|", "" if plan.is_within_capacity else "DOES NOT FIT")


if __name__ == "__main__":
    main()
