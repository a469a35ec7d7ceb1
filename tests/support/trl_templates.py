"""Builds a renderer for each chat template in the trl package, using a byte tokenizer with the template's markers."""

import re
from datetime import date
from functools import cache

from rollforge.chat.renderer import Renderer
from support.model_families import TEMPLATE_DIRECTORY
from support.tiny_models import make_byte_tokenizer

TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
DEEPSEEK_EOS = f"<{_BAR}end▁of▁sentence{_BAR}>"
_SPECIAL_TOKEN = re.compile(
    rf'<\|(?:\w+\|?|"\|)>|<\w+\|>|<{_BAR}[^<>{_BAR}\n]+{_BAR}>|<(?:start|end)_of_\w+>|</?assistant>'
    r"|\[/?(?:INST|THINK|ARGS|TOOL_\w+|SYSTEM_PROMPT|AVAILABLE_TOOLS)\]"
)
_ADDED_TOKEN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
# Tokens that these families' tokenizers have, although some of their templates never write them.
_UNWRITTEN_TOKENS = {"lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"], "phi": ["<|user|>", "<|assistant|>"]}


def make_tokenizer(template_name):
    source = (TEMPLATE_DIRECTORY / f"{template_name}.jinja").read_text(encoding="utf-8")
    special_tokens = set(_SPECIAL_TOKEN.findall(source))
    for family, tokens in _UNWRITTEN_TOKENS.items():
        if template_name.startswith(family):
            special_tokens.update(tokens)
    eos = "</s>" if template_name.startswith(("llava", "mistral", "tinyllama")) else "<|endoftext|>"
    return make_byte_tokenizer(source, sorted(special_tokens), sorted(set(_ADDED_TOKEN.findall(source))), eos=eos)


@cache
def get_renderer(template_name, **variables):
    """Return a cached renderer for `template_name`.

    Only GLM's stop tokens are declared, as in its generation config. The others must be inferred from the template.
    """
    tokenizer = make_tokenizer(template_name)
    declared_tokens = ["<|user|>", "<|observation|>"] if template_name.startswith("glm") else []
    declared_ids = tokenizer.convert_tokens_to_ids(declared_tokens)
    return Renderer(tokenizer, day=date.today(), variables=variables, declared_stop_ids=declared_ids)
