"""Token-exact training steps in which a tiny model calls tools through MCP, and through Anthropic's client."""

import sys
from pathlib import Path

import anthropic
import pytest
import torch
from safetensors.torch import load_file
from support import mcp_counter
from support.model_families import make_family_renderer
from support.tiny_models import compute_reference_logprobs, make_tiny_network, read_lines

import rollforge

CALL_TOKENS = [f'\n{{"name": "add", "arguments": {{"amount": {amount}}}}}\n' for amount in (1, 2)]
ADD_TOOL = {"name": "add", "input_schema": {"type": "object", "properties": {"amount": {"type": "integer"}}}}


class McpCounter:
    @property
    def mcp_servers(self):
        return {
            "counter": {"command": sys.executable, "args": [mcp_counter.__file__], "tools": ["add"], "shared": True}
        }

    def reward(self, messages):
        return sum(message["role"] == "tool" for message in messages)


class AnthropicAgent:
    async def agent(self, base_url, messages):
        total = 0
        request = {"model": "any", "tools": [ADD_TOOL], "system": [{"type": "text", "text": "Count."}]}
        async with anthropic.AsyncAnthropic(base_url=base_url, api_key="any", max_retries=0) as client:
            token_count = await client.messages.count_tokens(messages=messages, **request)
            while True:
                async with client.messages.stream(messages=messages, max_tokens=100, **request) as stream:
                    response = await stream.get_final_message()
                assert total or response.usage.input_tokens == token_count.input_tokens
                if response.stop_reason != "tool_use":
                    return
                (call,) = response.content
                total += call.input["amount"]
                result = {"type": "tool_result", "tool_use_id": call.id, "content": f"total={total}"}
                messages += [{"role": "assistant", "content": response.content}, {"role": "user", "content": [result]}]

    reward = McpCounter.reward


def save_tool_calling_model(directory):
    """Save and return a tiny network that, in each turn, samples either a call to `add` or a final word."""
    tokenizer = make_family_renderer("qwen2_5").tokenizer
    tokenizer.add_tokens([*CALL_TOKENS, "Done."])
    next_tokens = {
        "\n": ["<tool_call>", "Done."],
        "<tool_call>": CALL_TOKENS,
        **{token: ["</tool_call>"] for token in CALL_TOKENS},
        "</tool_call>": ["<|im_end|>"],
        "Done.": ["<|im_end|>"],
    }
    network = make_tiny_network("qwen2", max_position_embeddings=4096, eos_token_id=tokenizer.eos_token_id)
    with torch.no_grad():
        network.model.norm.weight.fill_(1)
        network.lm_head.weight.mul_(0.2)
        for dimension, (token, successors) in enumerate(next_tokens.items()):
            # The token's embedding dominates one dimension of the hidden state, which its successors' logits read.
            (token_id,) = tokenizer.encode(token, add_special_tokens=False)
            network.model.embed_tokens.weight[token_id, dimension] = 20
            network.lm_head.weight[tokenizer.convert_tokens_to_ids(successors), dimension] = 4
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return network, tokenizer


@pytest.mark.parametrize("env", [McpCounter, AnthropicAgent])
def test_training_step_uses_the_sampled_tokens_and_their_logprobs(env, job):
    network, tokenizer = save_tool_calling_model(Path("source"))
    settings = {"model": "source", "env": env, "tasks": [{"prompt": "Go."}], "steps": 1, "prompts_per_step": 1}
    assert rollforge.train(**job | settings | {"group_size": 6, "max_turns": 3, "max_new_tokens": 8})["failed"] == 0
    (metrics,) = read_lines("run/metrics.jsonl")
    episodes = read_lines("run/episodes.jsonl")
    assert metrics["logprob_gap_max"] < 1e-4
    assert max(episode["turns"] for episode in episodes) == 3
    for episode in episodes:
        (sequence,) = episode["sequences"]
        assert (episode["reward_error"], episode["forks"]) == (None, 0)
        assert sum(sequence["trained"]) == episode["sampled_tokens"]
        assert tokenizer.decode(sequence["token_ids"]).count("<tool_response>\ntotal=") == episode["turns"] - 1
        with torch.no_grad():
            expected = compute_reference_logprobs(network, sequence["token_ids"], sequence["trained"])
        actual = torch.tensor(sequence["logprobs"])[torch.tensor(sequence["trained"], dtype=torch.bool)]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert not torch.equal(load_file("run/model/model.safetensors")["lm_head.weight"], network.lm_head.weight)
