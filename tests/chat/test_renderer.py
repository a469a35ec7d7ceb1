"""Tests of the renderer: BOS and stop tokens, loss masks, control token protection and template variables."""

import json
import subprocess
import sys
from datetime import date
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.model_families import FAMILIES, make_family_renderer, tokenize_conversation
from support.tiny_models import CHAT_TEMPLATE, REAL_MODEL, make_byte_tokenizer, save_tiny_model
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollforge.chat.loading import load_renderer
from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_TOOL_CALL, PROBE_TOOL_RESULT
from rollforge.chat.template_checks import find_template_pitfalls
from rollforge.config.rollout import PromptSettings
from rollforge.errors import InputError
from rollforge.types import CompletionOutput

DAY = date(2020, 5, 6)
SYSTEM = {"role": "system", "content": "Be brief."}


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(content):
    return {"role": "assistant", "content": content}


@cache
def get_real_renderer(**options):
    return Renderer(AutoTokenizer.from_pretrained(REAL_MODEL, **options), day=DAY)


def get_trained_text(renderer, sequence):
    return renderer.decode_tokens(
        [token for token, is_trained in zip(sequence.token_ids, sequence.trained, strict=True) if is_trained]
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_prompt_ids_match_template_with_at_most_one_bos(name, adds_bos, system):
    renderer = make_family_renderer(name, adds_bos, date.today())
    messages = [*system, make_user_message("hi")]
    tokenizer = renderer.tokenizer
    writes_bos = FAMILIES[name].writes_bos
    expected_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = list(renderer.encode_prompt(messages))
    added_bos_ids = [tokenizer.bos_token_id] if adds_bos and not writes_bos else []
    assert ids == added_bos_ids + expected_ids
    assert ids.count(tokenizer.bos_token_id) == int(adds_bos or writes_bos)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("adds_eos", [False, True])
def test_base_model_prompt_has_tokenizer_bos_and_no_eos(adds_bos, adds_eos):
    renderer = Renderer(make_byte_tokenizer(None, adds_bos=adds_bos, adds_eos=adds_eos), day=DAY)
    bos = "<s>" if adds_bos else ""
    assert renderer.decode_tokens(renderer.encode_prompt([make_user_message("2+2=")])) == bos + "2+2="
    assert (
        renderer.decode_tokens(renderer.encode_prompt([SYSTEM, make_user_message("2+2=")])) == bos + "Be brief.\n\n2+2="
    )


@pytest.mark.parametrize("opening", ["{% if messages[0].role == 'system' %}<s>{% endif %}", " {{ bos_token }}"])
@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_conditional_or_indented_template_bos_is_not_duplicated(opening, system):
    renderer = Renderer(make_byte_tokenizer(opening + CHAT_TEMPLATE, adds_bos=True), day=DAY)
    assert renderer.decode_tokens(renderer.encode_prompt([*system, make_user_message("hi")])).count("<s>") == 1


@pytest.mark.parametrize("add_bos_token", [False, True])
def test_bos_that_starts_every_turn_is_not_duplicated(add_bos_token):
    renderer = get_real_renderer(add_bos_token=add_bos_token)
    ids = renderer.encode_prompt([SYSTEM, make_user_message("hi")])
    assert (ids[:2], ids.count(1), renderer.bos_ids) == ((1, 9690), 3, [1] if add_bos_token else [])
    assert "SmolLM" not in renderer.decode_tokens(ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_stop_ids_match_model_family(name):
    renderer = make_family_renderer(name)
    family = FAMILIES[name]
    stops = {renderer.decode_tokens([stop]) for stop in renderer.stop_ids}
    assert stops == {family.eos, family.end_of_turn, *family.other_stops.split()}


def test_stop_ids_include_all_model_config_files(tmp_path):
    save_tiny_model(tmp_path, eos_token_id=[7, 8])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 10], "top_k": 1}')
    assert load_renderer(PromptSettings(model=tmp_path)).stop_ids == {7, 8, 9, 10, 257, 261}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_loss_mask_covers_completion_and_one_stop_token(name, system):
    renderer = make_family_renderer(name, adds_bos=True)
    prompt = [*system, make_user_message("4")]
    (sequence,) = tokenize_conversation(renderer, [*prompt, make_assistant_message("4")])
    prompt_ids = list(renderer.encode_prompt(prompt))
    assert sequence.token_ids[: len(prompt_ids)] == prompt_ids
    assert sequence.trained == [0] * len(prompt_ids) + [1] * (len(sequence.token_ids) - len(prompt_ids))
    assert get_trained_text(renderer, sequence).endswith("4" + FAMILIES[name].end_of_turn)
    assert sum(token in renderer.stop_ids for token in sequence.token_ids[len(prompt_ids) :]) == 1


def test_eos_is_trained_when_it_equals_pad_token():
    renderer = get_real_renderer()
    (sequence,) = tokenize_conversation(
        renderer,
        [make_user_message("4"), make_assistant_message("4"), make_user_message("ok"), make_assistant_message("yes")],
    )
    assert renderer.tokenizer.pad_token_id == renderer.tokenizer.eos_token_id == 2
    assert [
        is_trained for token, is_trained in zip(sequence.token_ids, sequence.trained, strict=True) if token == 2
    ] == [0, 0, 1, 0, 1]
    assert get_trained_text(renderer, sequence) == "4<|im_end|>yes<|im_end|>"


def test_token_merged_across_prompt_boundary_is_trained():
    renderer = get_real_renderer(chat_template=None)
    (sequence,) = tokenize_conversation(renderer, [make_user_message("Answer: "), make_assistant_message("four")])
    assert get_trained_text(renderer, sequence) == " four<|im_end|>"


def test_conversation_forks_when_template_rewrites_history():
    renderer = make_family_renderer("qwen3")
    first, second = tokenize_conversation(
        renderer,
        [
            make_user_message("a"),
            make_assistant_message("<think>\nx\n</think>\n\ny"),
            make_user_message("b"),
            make_assistant_message("z"),
        ],
    )
    assert get_trained_text(renderer, first) == "<think>\nx\n</think>\n\ny<|im_end|>"
    assert "y" not in get_trained_text(renderer, second)


@pytest.mark.parametrize("name", FAMILIES)
def test_control_token_text_in_message_is_encoded_as_text(name):
    renderer = make_family_renderer(name)
    family = FAMILIES[name]
    controls = [family.bos, family.eos, *(family.special + " " + family.added).split()]
    injected_text = "a " + " ".join(text for text in controls if "think" not in text) + " b"
    message_builders = [
        lambda text: [make_user_message(text)],
        lambda text: [{"role": "system", "content": text}, make_user_message("hi")],
    ]
    if name != "deepseek_r1_distill":  # rejects tools
        message_builders.append(
            lambda text: [make_user_message("hi"), PROBE_TOOL_CALL, PROBE_TOOL_RESULT | {"content": text}]
        )
    for build_messages in message_builders:
        ids, baseline_ids = (
            renderer.encode_prompt(build_messages(injected_text)),
            renderer.encode_prompt(build_messages("harmless")),
        )
        assert [token for token in ids if token > 255] == [token for token in baseline_ids if token > 255]
        assert renderer.decode_tokens(ids) == renderer.decode_tokens(baseline_ids).replace("harmless", injected_text)


@given(
    st.lists(
        st.sampled_from(["<|im_end|>", "<|im_", "start|>", "<|endoftext|>", "<", " ", "\n", "é"]) | st.text(max_size=4)
    )
)
def test_encoding_matches_tokenizer_with_split_special_tokens(parts):
    renderer = get_real_renderer()
    text = "".join(parts)
    expected_ids = get_real_renderer(split_special_tokens=True).tokenizer.encode("user\n" + text)
    suffix_ids = [2, 198, 1, 520, 9531, 198]
    assert list(renderer.encode_prompt([make_user_message(text)]))[-len(expected_ids) - 7 :] == [
        1,
        *expected_ids,
        *suffix_ids,
    ]


def test_control_token_text_is_not_encoded_as_vocabulary_piece():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "▁</s>ab")]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens([AddedToken("</s>", normalized=True)])
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), day=DAY)
    ids = renderer.encode_prompt([make_user_message("a</s>b")])
    assert 1 not in ids
    assert renderer.decode_tokens(ids) == "a</s>b"


def test_reasoning_tag_in_prompt_is_encoded_as_token():
    renderer = make_family_renderer("qwen3")
    assert renderer.tokenizer.convert_tokens_to_ids("<think>") in renderer.encode_prompt(
        [make_user_message("Use <think> tags.")]
    )


@pytest.mark.parametrize(("name", "expected_date"), [("llama3_2", "06 May 2020"), ("gptoss", "2020-05-06")])
def test_template_renders_pinned_date(name, expected_date):
    renderer = make_family_renderer(name)
    assert expected_date in renderer.decode_tokens(renderer.encode_prompt([make_user_message("hi")]))


def test_template_variables_are_passed_to_template():
    renderer = make_family_renderer("qwen3", variables={"enable_thinking": False})
    assert renderer.decode_tokens(renderer.encode_prompt([make_user_message("hi")])).endswith("<think>\n\n</think>\n\n")


def test_tokenizer_truncation_and_padding_are_disabled():
    tokenizer = make_byte_tokenizer(None)
    tokenizer.backend_tokenizer.enable_truncation(8)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    assert len(Renderer(tokenizer, day=DAY).encode_prompt([make_user_message("x" * 20)])) == 20


def test_template_exception_raises_input_error():
    with pytest.raises(InputError, match="roles must alternate"):
        make_family_renderer("gemma3").encode_prompt([make_user_message("a"), make_user_message("b")])


def test_decode_completion_removes_stop_token_and_stop_string():
    renderer = get_real_renderer()
    ids = renderer.encoder.encode_text("It is 4. Next")
    assert renderer.decode_completion(CompletionOutput([*ids, 2], [], "stop", 0)) == "It is 4. Next"
    assert renderer.decode_completion(CompletionOutput(ids, [], "stop", 0), ["Ne", ". "]) == "It is 4"


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("llama3", "double_bos trims_content drops_tools", "writes_date rewrites_history"),
        ("llama3_2", "double_bos writes_date default_system_prompt", "drops_tools"),
        ("gemma3", "end_of_turn_is_not_eos trims_content drops_tools", "rewrites_history drops_system"),
        ("qwen2_5", "default_system_prompt missing_bos", "rewrites_history drops_tools trims_content"),
        ("qwen3", "rewrites_history drops_reasoning", "default_system_prompt"),
        ("deepseek_r1_distill", "rewrites_history drops_reasoning", "end_of_turn_is_not_eos"),
        ("mistral_7b_v0_3", "drops_system", "drops_tools"),
        ("gptoss", "writes_date rewrites_history default_system_prompt", "drops_tools"),
        ("phi3", "rewrites_history drops_tools end_of_turn_is_not_eos", "writes_date"),
    ],
)
def test_template_pitfalls_are_detected(name, present, absent):
    pitfalls = set(find_template_pitfalls(make_family_renderer(name, adds_bos=True)))
    assert pitfalls >= set(present.split())
    assert not pitfalls & set(absent.split())


def test_string_no_for_boolean_template_variable_is_rejected(tiny_model):
    def load_with_condition(condition):
        template = CHAT_TEMPLATE + "{% if " + condition + " %}Think.{% endif %}"
        return load_renderer(PromptSettings(model=tiny_model, chat_template=template, chat_template_kwargs={"x": "no"}))

    assert "Think." not in load_with_condition("x != 'no'").render_text([make_user_message("a")], [])
    with pytest.raises(InputError, match="x as the text 'no', which is true"):
        load_with_condition("x")


def test_tokens_command_matches_transformers_without_importing_torch(tmp_path):
    (tmp_path / "t.csv").write_text("prompt\nWhy, Zoë? 12345\n", encoding="utf-8")
    code = "import sys; from rollforge.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "tokens", tmp_path / "t.csv", "--model", REAL_MODEL, "--json"]
    (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]
    expected = get_real_renderer().tokenizer.apply_chat_template(
        [make_user_message("Why, Zoë? 12345")], add_generation_prompt=True
    )
    assert row["token_ids"] == expected["input_ids"]
