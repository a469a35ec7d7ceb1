"""Separates a completion's reasoning from its final text, for the markers of every model family."""

import re
from dataclasses import dataclass

from rollforge.types import Message

# The message fields in which APIs and chat templates keep reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class ReasoningTags:
    """The opening and closing tags that enclose a model family's reasoning. The final text follows the closing tag."""

    opening: str
    closing: str
    padding: str = ""  # written between each tag and the reasoning
    separator: str = ""  # written between the closing tag and the final text

    def enclose_reasoning(self, reasoning: str, final_text: str) -> str:
        """Return a completion that consists of `reasoning`, enclosed in the tags, followed by `final_text`."""
        return f"{self.opening}{self.padding}{reasoning}{self.padding}{self.closing}{self.separator}{final_text}"

    def starts_with_reasoning(self, text: str) -> bool:
        """Return whether `text` starts with a terminated reasoning block, and not with prose that mentions the tags.

        The opening tag may be missing, since it can be part of the prompt.
        """
        reasoning, closing, _ = text.partition(self.closing)
        return bool(closing) and (reasoning.lstrip().startswith(self.opening) or self.opening not in reasoning)

    def partition_reasoning(self, text: str) -> tuple[str, str]:
        """Return the reasoning before the first closing tag, and all the text after it.

        This is for messages that will be rendered again, which must lose no text. Without a closing tag, the reasoning
        is empty and `text` is returned unchanged.
        """
        reasoning, closing, remainder = text.partition(self.closing)
        if not closing:
            return "", text
        return reasoning.strip().removeprefix(self.opening).strip(), remainder.lstrip("\n")


THINK_TAGS = ReasoningTags("<think>", "</think>", padding="\n", separator="\n\n")
REASONING_TAGS = (
    THINK_TAGS,
    ReasoningTags("<|channel>thought", "<channel|>", padding="\n"),  # Gemma 4
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<thought>", "</thought>"),  # Gemini's OpenAI-compatible API, EXAONE Deep
    ReasoningTags("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningTags("◁think▷", "◁/think▷"),  # Kimi-VL
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
)
_TAGS_BY_MARKER = {marker: tags for tags in REASONING_TAGS for marker in (tags.opening, tags.closing)}
_TAG_PATTERN = re.compile("|".join(map(re.escape, _TAGS_BY_MARKER)))

# Other families write a completion as segments, each with a header that names its channel: GPT-OSS (`<|channel|>`),
# Muse (`to=`) and Inkling (`<|content_`). The generation prompt holds the start of the first header.
_SEGMENT_START = r"(?:<\|start\|>assistant|<\|message_model\|>)"
_SEGMENT_HEADER = (
    r"(?:(?: ?to=[\w.-]++)?<\|channel\|>[^<]{0,200}+(?:<\|constrain\|>[^<]{0,40}+)?<\|message\|>"
    r"| ?to=[\w.-]++<\|message\|>"
    r"|<\|content_(?:thinking|text)\|>"
    r"|[\w.-]{0,200}+<\|content_invoke_tool_json\|>)"
)
_FIRST_HEADER_PATTERN = re.compile(rf"\s*?{_SEGMENT_START}?{_SEGMENT_HEADER}")
_HEADER_PATTERN = re.compile(rf"(?:\A\s*?|{_SEGMENT_START}|(?=<\|channel\|>))({_SEGMENT_HEADER})")
_SEGMENT_END_PATTERN = re.compile(r"<\|(?:start|end|return|call|eom|eot|end_message|message_model)\|>")
_CHANNEL_PATTERNS = {
    "reasoning": re.compile(r"<\|channel\|>analysis\s*<|to=self<|<\|content_thinking\|>"),
    "final": re.compile(r"<\|channel\|>final|to=user<|<\|content_text\|>"),
    "commentary": re.compile(r"\A<\|channel\|>commentary\s*<\|message\|>|to=commentary<"),
}
_OPENING_MARKERS = (
    *(tags.opening for tags in REASONING_TAGS),
    *("<|channel|>analysis<|message|>", "to=self<|message|>", "<|content_thinking|>"),
)
# Blank lines, or spaces on the closing tag's line. The indentation of a first line of code is part of the final text.
_SEPARATOR_PATTERN = re.compile(r"\A(?:\s*\n|[ \t]+)")


def split_reasoning(text: str) -> tuple[str, str]:
    """Split the completion `text` into its reasoning, without markers, and the final text that follows it.

    Text without markers is returned unchanged as the final text. Unterminated reasoning has no final text after it. The
    opening tag may be missing, because a chat template can include it in the prompt.
    """
    reasoning_parts: list[str] = []
    if has_channels(text):
        reasoning_parts, text = _split_channels(text)
    while tags := find_reasoning_tags(text):
        closed_reasoning, closing, text = text.rpartition(tags.closing)
        text, _, open_reasoning = text.partition(tags.opening)
        reasoning_parts += [*closed_reasoning.replace(tags.opening, tags.closing).split(tags.closing), open_reasoning]
        if closing:
            text = _SEPARATOR_PATTERN.sub("", text)
    return "\n".join(filter(None, map(str.strip, reasoning_parts))), text


def get_final_text(text: str) -> str:
    """Return the completion `text` with its reasoning removed."""
    return split_reasoning(text)[1]


def split_message_reasoning(message: Message) -> tuple[str, str]:
    """Return an assistant message's reasoning, from a reasoning field and from its content, and its final text."""
    inline_reasoning, final_text = split_reasoning(message.get("content") or "")
    field_values = [value.strip() for name in REASONING_FIELDS if isinstance(value := message.get(name), str)]
    field_reasoning = next(filter(None, field_values), "")
    return "\n".join(dict.fromkeys(filter(None, [field_reasoning, inline_reasoning]))), final_text


def find_reasoning_tags(text: str) -> ReasoningTags | None:
    """Return the pair of tags that the first reasoning tag in `text` belongs to, or None if there is no tag."""
    match = _TAG_PATTERN.search(text)
    return _TAGS_BY_MARKER[match[0]] if match else None


def find_unclosed_tags(text: str) -> ReasoningTags | None:
    """Return the tag pair of the reasoning block that is unterminated at the end of `text`, or None."""
    tags = find_reasoning_tags(text)
    return tags if tags and tags.opening in text.rpartition(tags.closing)[2] else None


def is_reasoning_open(text: str) -> bool:
    """Return whether the partial completion `text` ends within its reasoning."""
    if not has_channels(text):
        return find_unclosed_tags(text) is not None
    *_, header, body = _HEADER_PATTERN.split(text)
    return bool(_CHANNEL_PATTERNS["reasoning"].search(header)) and not _SEGMENT_END_PATTERN.search(body)


def may_open_reasoning(text: str) -> bool:
    """Return whether the partial completion `text` is so short that it may be the start of an opening marker."""
    start = text.lstrip().removesuffix("\ufffd")  # an incomplete UTF-8 sequence decodes to this character
    return any(marker.startswith(start) for marker in _OPENING_MARKERS)


def has_channels(text: str) -> bool:
    """Return whether the completion `text` starts with a channel header, as for GPT-OSS, Muse and Inkling."""
    return _FIRST_HEADER_PATTERN.match(text) is not None


def _split_channels(text: str) -> tuple[list[str], str]:
    """Split `text` into its reasoning segments and its user-facing text. Tool calls are excluded from both."""
    segments: dict[str, list[str]] = {channel: [] for channel in _CHANNEL_PATTERNS}
    _, *parts = _HEADER_PATTERN.split(text)
    for header, body in zip(parts[::2], parts[1::2], strict=True):
        for channel, pattern in _CHANNEL_PATTERNS.items():
            if pattern.search(header):
                segments[channel].append(_SEGMENT_END_PATTERN.split(body, maxsplit=1)[0])
                break
    return segments["reasoning"], "\n".join(segments["final"] or segments["commentary"])
