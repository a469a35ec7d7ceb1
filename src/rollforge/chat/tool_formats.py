"""The tool call syntaxes of model families. A template's format is the one that parses its rendered probe call."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollforge.chat.argument_values import find_literal_end, parse_literal
from rollforge.utils.reasoning import find_reasoning_tags

type Call = tuple[str, Any]  # a name, and arguments as an object or as JSON text
type CallParser = Callable[[str], Iterator[Call]]

_NAME = r"([\w.-]+)"


@dataclass(frozen=True)
class ToolFormat:
    """One tool call syntax.

    `opening` is a pattern for the start of the calls. `parse` yields the calls from there, or raises ValueError.
    """

    name: str
    opening: str
    parse: CallParser
    untyped: bool = False  # values are unquoted strings, so the tool's schema determines their types
    closing: str = ""  # the text that ends the calls, in families whose templates may write content after them
    # Writes calls as message content, for the family's templates that ignore `tool_calls`.
    write: Callable[[Sequence[Call]], str] | None = None

    def split_tool_calls(self, text: str) -> tuple[str, list[Call]]:
        """Return the text before the calls, and the calls. Calls inside the reasoning are ignored."""
        starts = [0]
        reasoning_end = None
        if tags := find_reasoning_tags(text):
            reasoning_end = tags.closing
            ends = [match.end() for match in re.finditer(re.escape(reasoning_end), text)]
            if text.lstrip().startswith(tags.opening):
                starts = []
            starts += [*ends[:1], *ends[-1:]]
        for start in starts:
            if not (match := re.search(self.opening, text[start:])):
                break
            content, calls_text = text[: start + match.start()], text[start + match.start() :]
            later_end_count = calls_text.count(reasoning_end) if reasoning_end else 0
            try:
                calls = self._parse_calls(calls_text)
            except ValueError:
                if later_end_count:
                    continue
                raise
            # A later closing tag puts these calls inside the reasoning, unless it is text in one of their arguments.
            if not reasoning_end or later_end_count <= str(calls).count(reasoning_end):
                return content.rstrip(), calls
        return text, []

    def _parse_calls(self, text: str) -> list[Call]:
        try:
            calls = list(self.parse(text))
        except RecursionError:
            raise ValueError("the arguments are nested too deeply") from None
        if not calls:
            raise ValueError("it is not in the form that the tools are called in")
        return calls


def _match_after_whitespace(pattern: str, text: str, position: int) -> re.Match[str] | None:
    """Match `pattern` at `position`, after any whitespace."""
    return re.compile(r"\s*+(?:" + pattern + ")", re.DOTALL).match(text, position)


def _decode_json_at_offset(text: str, start: int) -> Any:
    return json.JSONDecoder().raw_decode(text[start:].lstrip())[0]


def _unpack_call_object(value: Any) -> Call:
    """Return the name and arguments of a JSON call object. Raise ValueError if it has no name."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it should be a JSON object with "name" and "arguments"')
    return value["name"], next((value[key] for key in ("arguments", "parameters", "args") if key in value), None)


def _parse_json_calls(marker: str, text: str) -> Iterator[Call]:
    """Yield the calls in `text`: the regex `marker`, then JSON. Its group, if any, captures the tool name."""
    position = 0
    while match := re.compile(marker + r"\s*").search(text, position):
        value, position = json.JSONDecoder().raw_decode(text, match.end())
        yield (match[1], value) if match.groups() else _unpack_call_object(value)


def _parse_mistral_list(text: str) -> Iterator[Call]:
    calls = _decode_json_at_offset(text, len("[TOOL_CALLS]"))
    return map(_unpack_call_object, calls if isinstance(calls, list) else [calls])


def _parse_llama_call(text: str) -> Iterator[Call]:
    yield _unpack_call_object(_decode_json_at_offset(text, text.index("{")))


def _parse_xml_calls(call_pattern: str, argument_pattern: str, text: str) -> Iterator[Call]:
    """Yield the calls in `text` whose arguments are XML tags. `argument_pattern` has the groups `key` and `value`.

    Its optional group `json` marks a JSON-encoded value, and `cdata` is an alternative to `value`.
    """
    position = 0
    while call := re.compile(call_pattern).search(text, position):
        arguments = {}
        position = call.end()
        while argument := _match_after_whitespace(argument_pattern + r"(?=\s*+(?:<|\Z))", text, position):
            groups = argument.groupdict()
            value = groups["cdata"] if groups["value"] is None else groups["value"]
            arguments[groups["key"]] = parse_literal(value) if groups.get("json") else value
            position = argument.end()
        if not _match_after_whitespace(rf"</|{call_pattern}|\Z", text, position):
            raise ValueError("an argument's tags are missing or not closed")
        yield call[1], arguments


_GEMMA_QUOTE = r'<\|"\|>'
_GEMMA_TOKEN = re.compile(
    rf"{_GEMMA_QUOTE}(?P<string>.*?){_GEMMA_QUOTE}|(?<=[{{,])\s*+(?P<key>[^][{{}},:<\"]++)(?=:)|(?P<null>\bNone\b)",
    re.DOTALL,
)


def _parse_gemma_calls(text: str) -> Iterator[Call]:
    """Yield the Gemma 4 calls in `text`. Arguments are JSON with unquoted keys and a token as string delimiter."""

    def convert_token(match: re.Match[str]) -> str:
        if match["null"]:
            return "null"
        return json.dumps(match["string"] if match["key"] is None else match["key"].strip())

    return _parse_json_calls(rf"<\|tool_call>call:{_NAME}(?=\s*\{{)", _GEMMA_TOKEN.sub(convert_token, text))


# Without escapes, a string ends at the first quote that the next argument or the end of the call follows.
_UNESCAPED_STRING = r"""(['"])(.*?)\1(?=,\s*[\w.-]+=|\)(?:,\s*[\w.-]+\(|\]\s*(?:<\|tool_call_end\|>|\Z)))"""


def _parse_python_calls(opening: str, closing: str, text: str, unescaped_quote: str = "") -> Iterator[Call]:
    """Yield the `name(key=value)` calls in each block of `text` between the patterns `opening` and `closing`.

    Python's parser would reject names such as `get-time` and `from`, so it parses only the values. Strings delimited by
    `unescaped_quote` are read literally, for templates that render them without escape sequences.
    """
    position = 0
    while block := re.compile(opening).search(text, position):
        position = block.end()
        while call := _match_after_whitespace(rf",?\s*{_NAME}\(", text, position):
            arguments = {}
            position = call.end()
            while key := _match_after_whitespace(rf",?\s*{_NAME}\s*=\s*", text, position):
                is_unescaped = unescaped_quote and text.startswith(unescaped_quote, key.end())
                if is_unescaped and (string := _match_after_whitespace(_UNESCAPED_STRING, text, key.end())):
                    position = string.end()
                    arguments[key[1]] = string[2]
                else:
                    position = find_literal_end(text, key.end())
                    arguments[key[1]] = parse_literal(text[key.end() : position])
            if not (call_end := _match_after_whitespace(r",?\s*\)", text, position)):
                raise ValueError("each argument should be written as name=value")
            position = call_end.end()
            yield call[1], arguments
        if not _match_after_whitespace(rf",?\s*(?:{closing}|\Z)", text, position):
            raise ValueError("each call should be written as tool(name=value)")


def _format_hermes_calls(calls: Sequence[Call]) -> str:
    objects = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def _format_lfm_calls(calls: Sequence[Call]) -> str:
    def format_arguments(arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return str(arguments)
        return ", ".join(
            f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
            for key, value in arguments.items()
        )

    formatted_calls = ", ".join(f"{name}({format_arguments(arguments)})" for name, arguments in calls)
    return f"<|tool_call_start|>[{formatted_calls}]<|tool_call_end|>"


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_format_deepseek_tag = f"<{_BAR}tool▁{{}}{_BAR}>".format
_DSML = f"{_BAR}DSML{_BAR} ?"
_LFM_OPENING = r"<\|tool_call_start\|>"
_parse_lfm_calls = partial(_parse_python_calls, _LFM_OPENING + r"\s*\[?", r"\]|<\|tool_call_end\|>")

HERMES = ToolFormat("hermes", "<tool_call>", partial(_parse_json_calls, "<tool_call>"), write=_format_hermes_calls)
FORMATS = [
    HERMES,
    ToolFormat(
        "harmony",
        r"(?:\A|<\|start\|>assistant|(?=<\|channel\|>))(?:<\|channel\|>\w+)? ?to=functions\.",
        partial(_parse_json_calls, rf"to=functions\.{_NAME}.{{0,80}}?<\|message\|>"),
    ),
    ToolFormat(
        "qwen-xml",
        "<tool_call>",
        partial(
            _parse_xml_calls,
            r"<tool_call>\s*<function=([^<>]+)>",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        untyped=True,
    ),
    ToolFormat(
        "glm",
        "<tool_call>",
        partial(
            _parse_xml_calls,
            rf"<tool_call>\s*{_NAME}",
            r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        untyped=True,
    ),
    ToolFormat("mistral-list", r"\[TOOL_CALLS\]", _parse_mistral_list),
    ToolFormat(
        "mistral", r"\[TOOL_CALLS\]", partial(_parse_json_calls, rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]")
    ),
    ToolFormat(
        "deepseek",
        _format_deepseek_tag("calls▁begin"),
        partial(
            _parse_json_calls,
            rf"{_format_deepseek_tag('call▁begin')}(?:function{_format_deepseek_tag('sep')})?{_NAME}"
            rf"(?:\s*```json|{_format_deepseek_tag('sep')})",
        ),
    ),
    ToolFormat(
        "deepseek-dsml",
        rf"<{_DSML}\w*calls>",
        partial(
            _parse_xml_calls,
            rf'<{_DSML}invoke name="([^"]+)">',
            rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?:true|(?P<json>false))">'
            rf"(?P<value>.*?)</{_DSML}parameter>",
        ),
    ),
    ToolFormat("gemma", r"<\|tool_call>", _parse_gemma_calls, closing="<tool_call|>"),
    ToolFormat("lfm", _LFM_OPENING, _parse_lfm_calls, closing="<|tool_call_end|>", write=_format_lfm_calls),
    *(
        ToolFormat(
            "lfm-unescaped", _LFM_OPENING, partial(_parse_lfm_calls, unescaped_quote=quote), closing="<|tool_call_end|>"
        )
        for quote in "'\""
    ),
    ToolFormat("olmo", "<function_calls>", partial(_parse_python_calls, "<function_calls>", "</function_calls>")),
    ToolFormat(
        "minicpm",
        '<function name="',
        partial(
            _parse_xml_calls,
            r'<function name="([^"]+)">',
            r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[(?P<cdata>.*?)\]\]>|(?P<value>.*?))</param>',
        ),
        untyped=True,
    ),
    ToolFormat(
        "muse",
        r"(?:\A|<\|start\|>assistant) ?to=(?!self<|user<|commentary<)",
        partial(
            _parse_xml_calls,
            r'<atem:invoke name="([^"]+)">',
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        untyped=True,
    ),
    ToolFormat(
        "inkling",
        r"(?:\A|<\|message_model\|>)[\w.-]*+<\|content_invoke_tool_json\|>",
        partial(_parse_json_calls, r"<\|content_invoke_tool_json\|>"),
    ),
    ToolFormat("llama", r'\A\s*+(?:<\|python_tag\|>)?\s*\{\s*(?:"type":\s*"function",\s*)?"name"', _parse_llama_call),
]
