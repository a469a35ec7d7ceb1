"""Finds the tokens with which a chat template ends a completion."""

from collections.abc import Collection, Mapping
from itertools import takewhile

from rollforge.chat.encoder import TextEncoder
from rollforge.chat.template import (
    PROBE_QUESTION,
    PROBE_REASONING,
    PROBE_RESPONSE,
    PROBE_TOOL_CALL,
    PROBE_TOOL_RESULT,
    ChatTemplate,
)
from rollforge.utils.reasoning import REASONING_FIELDS
from rollforge.utils.tokens import count_common_prefix


class StopTokens:
    """The stop tokens of a chat template, detected by rendering probe messages.

    `ids` contains all stop token ids. A completion's text is followed by `content_closing` and `end_of_turn_id`, and
    its last tool call by `end_of_call_id`.
    """

    def __init__(
        self,
        template: ChatTemplate,
        encoder: TextEncoder,
        control_tokens: Mapping[int, str],
        declared_ids: Collection[int],
        eos_id: int | None,
    ) -> None:
        self._template = template
        self._encoder = encoder
        self._control_tokens = control_tokens
        final_text = template.try_render(PROBE_QUESTION, PROBE_RESPONSE)
        final_suffix = final_text.partition(PROBE_RESPONSE["content"])[2].strip()
        final_ids = self._encode_control_prefix(final_suffix)
        history_text = template.try_render(PROBE_QUESTION, PROBE_RESPONSE, PROBE_QUESTION)
        history_ids = self._encode_control_prefix(history_text.partition(PROBE_RESPONSE["content"])[2])

        # Control tokens that close the text and precede the end of the turn, in Command R7B and Inkling.
        self.content_closing = ""
        self.end_of_turn_id = eos_id
        if final_ids:
            is_entire_suffix = self._decode_control_ids(final_ids) == final_suffix
            ends_every_turn = count_common_prefix(final_ids, history_ids) == len(final_ids)
            last_index = len(final_ids) - 1 if is_entire_suffix and ends_every_turn else 0
            end_index = next((index for index in range(last_index) if final_ids[index] in declared_ids), last_index)
            self.content_closing = self._decode_control_ids(final_ids[:end_index])
            self.end_of_turn_id = final_ids[end_index]
        elif history_ids and history_ids[0] in declared_ids:  # GLM ends a turn by opening the next one
            self.end_of_turn_id = history_ids[0]
        self.end_of_call_id = self._find_end_of_call()

        stop_ids = {*declared_ids, eos_id, self.end_of_turn_id, self.end_of_call_id}
        if history_ids and not self.content_closing and not self._ends_reasoning(history_ids[0]):
            stop_ids.add(history_ids[0])  # OLMo 3 ends earlier turns with another token than the last turn
        self.ids = frozenset(token_id for token_id in stop_ids if token_id is not None)

    def _find_end_of_call(self) -> int | None:
        """Return the token that follows a completion's last call. GPT-OSS, Gemma 4 and GLM have a dedicated one."""
        rendered = self._template.render_after_question(PROBE_TOOL_CALL).rstrip()
        _, name, suffix = rendered.rpartition("trial_tool")
        suffix_ids = self._encoder.encode_text(suffix)
        if not name or not suffix_ids or self.end_of_turn_id in suffix_ids:
            return self.end_of_turn_id
        if last_token := self._control_tokens.get(suffix_ids[-1]):
            two_calls = self._template.render_after_question(
                PROBE_TOOL_CALL | {"tool_calls": PROBE_TOOL_CALL["tool_calls"] * 2}
            )
            if two_calls.count(last_token) <= rendered.count(last_token):  # otherwise it closes each call
                return suffix_ids[-1]
        with_result = self._template.render_after_question(PROBE_TOOL_CALL, PROBE_TOOL_RESULT)
        result_ids = (
            self._encode_control_prefix(with_result[len(rendered) :]) if with_result.startswith(rendered) else []
        )
        return result_ids[0] if result_ids else self.end_of_turn_id

    def _ends_reasoning(self, token_id: int) -> bool:
        """Return whether the template also renders `token_id` inside a completion, like `<|end|>` in GPT-OSS."""
        rendered = self._template.try_render(
            PROBE_QUESTION, PROBE_RESPONSE | dict.fromkeys(REASONING_FIELDS, PROBE_REASONING)
        )
        return (
            self._control_tokens[token_id]
            in rendered.partition(PROBE_REASONING)[2].partition(PROBE_RESPONSE["content"])[0]
        )

    def _encode_control_prefix(self, text: str) -> list[int]:
        """Return the control tokens that `text` starts with, after any whitespace."""
        return list(takewhile(self._control_tokens.__contains__, self._encoder.encode_text(text.lstrip())))

    def _decode_control_ids(self, control_ids: list[int]) -> str:
        return "".join(self._control_tokens[token_id] for token_id in control_ids)
