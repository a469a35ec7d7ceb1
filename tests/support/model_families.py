"""Builds renderers from the trl package's chat templates and byte tokenizers with each model family's tokens."""

from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from rollforge.chat.loss_mask import ConversationTokenizer
from rollforge.chat.renderer import Renderer
from rollforge.data.conversations import Conversation
from support.tiny_models import make_byte_tokenizer

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"


@dataclass
class Family:
    """A model family's control tokens. Lists of tokens are space-separated."""

    bos: str
    eos: str
    end_of_turn: str
    writes_bos: bool
    special: str
    added: str = ""  # added tokens that are not marked as special
    other_stops: str = ""


_LLAMA = Family(
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    True,
    "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>",
)
_QWEN = Family(
    "<|unused|>", "<|endoftext|>", "<|im_end|>", False, "<|im_start|> <|im_end|>",
    "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>",
)  # fmt: skip
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK_END = f"<{_BAR}end▁of▁sentence{_BAR}>"
_DEEPSEEK = Family(
    f"<{_BAR}begin▁of▁sentence{_BAR}>", _DEEPSEEK_END, _DEEPSEEK_END, True, "",
    "<|User|> <|Assistant|> <|tool▁output▁begin|> <|tool▁output▁end|> <think> </think>".replace("|", _BAR),
)  # fmt: skip
_MISTRAL = Family("<s>", "</s>", "</s>", True, "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]")
_PHI = Family("<s>", "<|endoftext|>", "<|end|>", False, "<|system|> <|user|> <|assistant|> <|end|>")
FAMILIES = {
    "llama3": _LLAMA,
    "llama3_1": _LLAMA,
    "llama3_2": _LLAMA,
    "gemma3": Family("<bos>", "<eos>", "<end_of_turn>", True, "<start_of_turn> <end_of_turn>"),
    "qwen2_5": _QWEN,
    "qwen3": _QWEN,
    "deepseekv3": _DEEPSEEK,
    "deepseek_r1_distill": _DEEPSEEK,
    "mistral_7b_v0_3": _MISTRAL,
    "mistral_nemo": _MISTRAL,
    "phi3": _PHI,
    "phi3_5": _PHI,
    "phi4_mini": _PHI,
    "phi4": Family("<s>", "<|endoftext|>", "<|im_end|>", False, "<|im_start|> <|im_sep|> <|im_end|>"),
    "gptoss": Family(
        "<|startoftext|>", "<|return|>", "<|return|>", False, "<|start|> <|end|> <|message|> <|channel|> <|call|>",
        other_stops="<|call|>",
    ),
}  # fmt: skip


def make_family_renderer(name, adds_bos=False, day=date(2020, 5, 6), **options):
    """Return a renderer for the chat template `name`, over a byte tokenizer with that family's tokens."""
    family = FAMILIES[name]
    template = (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = make_byte_tokenizer(
        template, family.special.split(), family.added.split(), family.bos, family.eos, adds_bos
    )
    return Renderer(tokenizer, day=day, **options)


def tokenize_conversation(renderer, messages, first_trained=0, tools=()):
    """Return the tokenized sequences of one conversation, trained from the message at `first_trained`."""
    return ConversationTokenizer(renderer).tokenize_batch(
        [Conversation("", list(messages), first_trained, list(tools))]
    )[0]
