"""Training, evaluation and serving with images, through the public functions."""

import json
import shutil
import string
from pathlib import Path

import anthropic
import openai
import pytest
import torch
from safetensors.torch import load_file
from support.language_jobs import make_dataset_rows, write_rows
from support.mock_endpoint import serve_mock_endpoint
from support.model_servers import start_scripted_server
from support.servers import start_env_server
from support.tiny_models import read_lines, read_run_record
from support.vision_models import (
    compute_vision_logprobs,
    encode_data_url,
    encode_image,
    make_image,
    make_processor,
    save_vision_model,
)
from transformers import AutoModelForImageTextToText, Qwen3Config

import rollforge
from rollforge.chat.loading import load_renderer
from rollforge.config.algorithm_specs import DATASET_ALGORITHMS
from rollforge.config.rollout import PromptSettings
from rollforge.images.references import REFERENCE, store_image
from rollforge.images.store import IMAGE_STORE, ImageStore
from rollforge.models.vision.encoder import VisionEncoder

IMAGES = [make_image(seed) for seed in (20, 21)]
ENVIRONMENTS = """
import zlib

def brightness(reply, image):
    return zlib.crc32(reply.encode()) / 2**32 + image.getpixel((0, 0))[0]

class Zoom:
    def __init__(self, task):
        self.image = task["image"]

    @staticmethod
    def tasks(split):
        return [{"prompt": "Look.", "image": "data/0.png"}]

    def zoom(self, size: int):
        '''Return a corner of the image.'''
        return ["Zoomed:", self.image.crop((0, 0, size, size))]

    def respond(self, reply):
        return self.image.crop((0, 0, 8, 16))

    def reward(self, reply):
        return zlib.crc32(reply.encode()) / 2**32
"""


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture
def settings(vision_model, tmp_path, monkeypatch):
    """Return the settings of a small online run, and change to the directory of its files."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("environments.py").write_text(ENVIRONMENTS)
    for index, image in enumerate(IMAGES):
        image.save(f"data/{index}.png")
    rows = [{"prompt": "What?", "image": "0.png"}, {"prompt": "What?", "image": encode_data_url(IMAGES[1])}]
    tasks = write_rows("data/tasks.jsonl", rows)
    shared = {"model": vision_model, "device": "cpu", "out": "run", "quiet": True}
    return shared | {"env": "environments.py:brightness", "tasks": tasks, "max_new_tokens": 4}


@pytest.fixture
def encoded_slots(monkeypatch):
    """Return a list that gets an entry each time that any vision encoder runs."""
    slots = []
    encode = VisionEncoder._encode_image
    monkeypatch.setattr(VisionEncoder, "_encode_image", lambda self, slot: slots.append(slot) or encode(self, slot))
    return slots


def train_online(settings, **overrides):
    return rollforge.train(**settings | {"steps": 2, "prompts_per_step": 2, "group_size": 3, "lr": 1e-3} | overrides)


def clear_image_store(monkeypatch):
    """Forget all images for the rest of the test, as a new process would."""
    for name, value in vars(ImageStore()).items():
        monkeypatch.setattr(IMAGE_STORE, name, value)


@torch.no_grad()
def assert_episodes_match(model_directory, episodes):
    network = AutoModelForImageTextToText.from_pretrained(model_directory)
    processor = make_processor("qwen3_vl")
    for sequence in (sequence for episode in episodes for sequence in episode["sequences"]):
        inputs = (sequence["token_ids"], sequence["trained"], sequence["images"])
        sampled = torch.tensor(sequence["logprobs"])[torch.tensor(sequence["trained"], dtype=torch.bool)]
        torch.testing.assert_close(sampled, compute_vision_logprobs(network, processor, *inputs), atol=1e-4, rtol=0)


def test_grpo_encodes_and_stores_each_image_once(settings, encoded_slots, monkeypatch):
    train_online(settings, kl=0.1)
    assert len(encoded_slots) == 2
    assert sorted(path.read_bytes() for path in Path("run/images").iterdir()) == sorted(map(encode_image, IMAGES))
    assert not any(b"iVBOR" in path.read_bytes() for path in Path("run").glob("*.jsonl"))
    episodes = read_lines("run/episodes.jsonl")
    assert_episodes_match(settings["model"], [episode for episode in episodes if episode["step"] == 1])
    assert max(line["logprob_gap"] for line in read_lines("run/metrics.jsonl")) < 1e-4

    train_online(settings, kl=0.1, out="resumed", steps=1)
    train_online(settings, kl=0.1, out="resumed")
    assert read_run_record("resumed") == read_run_record("run")
    IMAGES[1].save("data/0.png")
    with pytest.raises(rollforge.InputError, match="the content of tasks has changed"):
        train_online(settings, kl=0.1, steps=3)

    # The run directory alone suffices for scoring, and for training on its episodes.
    shutil.rmtree("data")
    clear_image_store(monkeypatch)
    rollforge.score("run", env=settings["env"], out="scored")
    assert sorted(line["reward"] for line in read_lines("scored/episodes.jsonl")) == sorted(
        episode["reward"] for episode in episodes
    )
    clear_image_store(monkeypatch)
    encoded_slots.clear()
    rollforge.train(algo="sft", model=settings["model"], data="run", steps=1, batch_size=12, out="sft", quiet=True)
    assert len(encoded_slots) == 1  # the best episodes are those of one task


@pytest.mark.parametrize("algo", ["ppo", "distill", "sft", "dpo", "kto", "reward_model"])
def test_algorithm_reads_images(settings, encoded_slots, algo):
    if algo in DATASET_ALGORITHMS:
        rows = [row | {"image": image} for row, image in zip(make_dataset_rows(algo, 2), IMAGES, strict=True)]
        shared = {name: settings[name] for name in ("model", "device", "out", "quiet")}
        rollforge.train(algo=algo, data=rows, steps=1, batch_size=2, **shared)
    else:
        teacher = {"teacher": settings["model"]} if algo == "distill" else {}
        train_online(settings, algo=algo, steps=1, **teacher)
    assert len(encoded_slots) == len(set(encoded_slots)) == 2


def test_evaluation_inherits_processor_kwargs(settings):
    size = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    train_online(settings, steps=1, processor_kwargs={"size": size})
    rollforge.evaluate(**settings | {"model": "run", "out": "eval"})
    trained, evaluated = (read_lines(f"{name}/episodes.jsonl")[0]["prompt_tokens"] for name in ("run", "eval"))
    assert evaluated == trained


def test_exported_model_and_adapter_read_images(settings):
    train_online(settings, steps=1, lora_rank=2, lr=1e-2)
    for name in ("model", "adapter"):
        rollforge.evaluate(**settings | {"model": f"run/{name}", "out": name, "temperature": 1})
        assert_episodes_match("run/model", read_lines(f"{name}/episodes.jsonl"))


def test_trained_encoder_is_not_served_from_cache(settings):
    train_online(settings, train_vision=True, lr=1e-2)
    assert max(line["logprob_gap"] for line in read_lines("run/metrics.jsonl")) < 1e-4
    before, after = (load_file(f"{path}/model.safetensors") for path in (settings["model"], "run/model"))
    assert not torch.equal(*(weights["model.visual.patch_embed.proj.weight"] for weights in (before, after)))


def test_eval_with_images_from_environment(settings):
    early_stop = {"stop": list(string.ascii_letters), "max_new_tokens": 99}  # a truncated turn would end the episode
    rollforge.evaluate(**settings | {"env": "environments.py:Zoom", "max_turns": 3, "temperature": 1} | early_stop)
    episodes = read_lines("run/episodes.jsonl")
    assert [len(episode["sequences"][-1]["images"]) for episode in episodes] == [3, 3]
    assert_episodes_match(settings["model"], episodes)
    assert len(list(Path("run/images").iterdir())) == 4


def test_text_model_rejects_image(settings, tiny_model):
    with pytest.raises(rollforge.InputError, match=r"line 1: .* not a supported vision-language model"):
        rollforge.evaluate(**settings | {"model": tiny_model})


@pytest.mark.parametrize(("algo", "role"), [("distill", "teacher"), ("ppo", "critic")])
def test_incompatible_teacher_or_critic_is_rejected_before_loading(settings, algo, role):
    other = Path(shutil.copytree(settings["model"], "other"))
    processor_config = json.loads((other / "preprocessor_config.json").read_text())
    size = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    (other / "preprocessor_config.json").write_text(json.dumps(processor_config | {"size": size}))
    with pytest.raises(rollforge.InputError, match=rf"line 1: its image has .* for {role} '.*other'"):
        rollforge.train(**settings, algo=algo, **{role: other})
    Qwen3Config().save_pretrained(other)
    with pytest.raises(rollforge.InputError, match=rf"line 1: it has an image, but {role} '.*other' is not"):
        rollforge.train(**settings, algo=algo, **{role: other})


def test_vllm_sampler_rejects_images_before_it_starts(settings):
    with pytest.raises(rollforge.InputError, match="line 1: it has an image, but vLLM"):
        rollforge.train(**settings, sampler="vllm", vllm_path=shutil.which("false"))


def test_endpoint_gets_images_of_served_environment(settings):
    def respond(messages):
        return [("zoom", {"size": 5})] if len(messages) == 1 else "Done."

    with start_env_server("environments.py:Zoom") as server, serve_mock_endpoint(respond) as endpoint:
        options = {"model": "m", "base_url": endpoint.url, "env": server.url, "max_turns": 2, "quiet": True}
        rollforge.evaluate(out="run", **options)
        status, body, _ = server.send_request("/seed_session", {"prompt": "Look.", "image": "data/0.png"})
    assert status == 422 and "a server reads no files" in str(body)
    question, _, result = endpoint.requests[-1]["messages"]
    assert question["content"] == [
        {"type": "image_url", "image_url": {"url": encode_data_url(IMAGES[0])}},
        {"type": "text", "text": "Look."},
    ]
    assert result["content"][0] == {"type": "text", "text": "Zoomed:"}
    (zoomed,) = rollforge.load_images(store_image(result["content"][1]["image_url"]["url"]))
    assert zoomed.tobytes() == IMAGES[0].crop((0, 0, 5, 5)).tobytes()


def test_empty_image_from_a_tool_is_an_error_for_the_model(settings):
    with serve_mock_endpoint(lambda messages: [("zoom", {"size": 0})] if len(messages) == 1 else "Done.") as endpoint:
        rollforge.evaluate(model="m", base_url=endpoint.url, env="environments.py:Zoom", max_turns=2, out="run")
    assert endpoint.requests[-1]["messages"][-1]["content"].startswith("Error: The environment returned an invalid")


def test_model_server_reads_only_embedded_images(settings):
    renderer = load_renderer(PromptSettings(model=settings["model"]))
    url = encode_data_url(IMAGES[0])

    def send_chat_request(image_url):
        content = [{"type": "image_url", "image_url": {"url": image_url}}]
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])

    with start_scripted_server(renderer, lambda _: "A.<|im_end|>") as (client, sampler):
        send_chat_request(url)
        client.responses.create(
            model="m", input=[{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
        )
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}
        with anthropic.Anthropic(base_url=str(client.base_url), api_key="none") as messages_client:
            messages_client.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": [block]}])
        for location in ("data/0.png", Path("data/0.png").resolve().as_uri(), f"{client.base_url}models"):
            with pytest.raises(openai.UnprocessableEntityError, match="URLs are never fetched"):
                send_chat_request(location)
        # Each client of an endpoint writes the parts that the server reads.
        for api in ("chat", "responses", "messages"):
            endpoint = {"model": "m", "base_url": str(client.base_url), "api": api, "limit": 1, "out": api}
            rollforge.evaluate(env=settings["env"], tasks=settings["tasks"], quiet=True, **endpoint)
    assert [request.images for request in sampler.requests] == [(store_image(url),)] * 6
    assert not REFERENCE.search(renderer.decode_tokens(sampler.requests[0].prompt_ids))
