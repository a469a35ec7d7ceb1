"""Adds rows to a model's embeddings and head, for tokens that were added to its tokenizer."""

from typing import Any

import torch
from transformers import AutoTokenizer

from rollforge.models.network_reader import suppress_transformers_output
from rollforge.runs.adapter_paths import resolve_tokenizer_source


def grow_embeddings_for_tokenizer(network: Any, source: str) -> list[str]:
    """Call `grow_embeddings` with the size of the tokenizer of the model `source`."""
    tokenizer = AutoTokenizer.from_pretrained(resolve_tokenizer_source(source), trust_remote_code=False)
    return grow_embeddings(network, len(tokenizer))


@torch.no_grad()
def grow_embeddings(network: Any, token_count: int) -> list[str]:
    """Give `network` a vocabulary of at least `token_count`, and return the names of the modules that grew.

    A new row is the mean of the existing ones. It is then the same on every rank, and its logit is the mean logit.
    """
    if token_count <= len(network.get_input_embeddings().weight):
        return []
    old_shapes = {name: parameter.shape for name, parameter in network.named_parameters(remove_duplicate=False)}
    with suppress_transformers_output(), torch.random.fork_rng(devices=[]):
        network.resize_token_embeddings(token_count, mean_resizing=False)
    module_names = []
    for name, parameter in network.named_parameters(remove_duplicate=False):
        if parameter.shape != old_shapes[name]:
            old_row_count = old_shapes[name][0]
            parameter[old_row_count:] = parameter[:old_row_count].mean(0, dtype=torch.float32)
            module_names.append(name.rpartition(".")[0])
    return module_names
