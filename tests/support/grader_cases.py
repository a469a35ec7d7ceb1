"""Generates graded completions from a seed, and compares the built-in graders' rewards with a peer's.

Each case's expected reward is known by construction. A peer may differ only in a case that has a feature which
docs/graders.md lists as a difference.
"""

import json
import random
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import rollforge
from support.nemo_gym_graders import make_message_item, make_verify_request

_DOCS = Path(__file__).parents[2] / "docs/graders.md"


@dataclass(frozen=True)
class Case:
    row: dict
    output: str | list  # a completion, or Responses output items
    reward: int
    features: frozenset  # the names of the listed differences that apply to it

    @property
    def request(self):
        return make_verify_request(self.row, self.output)


def make_case(row, output, reward, *features):
    return Case(row, output, int(reward), frozenset(filter(None, features)))


def score_requests(directory, env, requests, **settings):
    """Return the rewards that `rollforge.score` gives /verify requests, in their order."""
    records = (request | {"_ng_task_index": index, "reward": 0} for index, request in enumerate(requests))
    (directory / "rollouts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    rollforge.score(directory / "rollouts.jsonl", env=env, out=str(directory / "run"), quiet=True, **settings)
    episodes = map(json.loads, (directory / "run/episodes.jsonl").read_text().splitlines())
    return [episode["reward"] for episode in sorted(episodes, key=lambda episode: episode["group"])]


def read_listed_differences(env, peer):
    """Return the names of the differences between `env` and `peer` that are listed in docs/graders.md."""
    rows = re.findall(r"^\| `(\w+)` \| ([^|]+) \| ([^|]+) \|", _DOCS.read_text().partition("## Differences")[2], re.M)
    return {name for row_env, name, peers in rows if row_env == env and peer in peers}


def assert_only_listed_differences(cases, rewards, peer_rewards, listed_differences, expect_all=True):
    """Assert that `rewards` are as expected, and that `peer_rewards` differ only by `listed_differences`.

    With `expect_all`, every listed difference must occur.
    """
    assert [(case, reward) for case, reward in zip(cases, rewards, strict=True) if reward != case.reward] == []
    disagreements = [case for case, reward in zip(cases, peer_rewards, strict=True) if reward != case.reward]
    assert [case for case in disagreements if not case.features & listed_differences] == []
    if expect_all:
        assert listed_differences - {feature for case in disagreements for feature in case.features} == set()


def add_reasoning(rng, text, other_text):
    """Return `text`, randomly prefixed with reasoning that contains `other_text`, and the resulting case feature."""
    return (f"<think>{other_text}</think>\n{text}", "reasoning") if rng.random() < 0.1 else (text, None)


def _format_math_variants(family, first, second):
    """Return the LaTeX of a value, and its equivalent notations, each paired with its feature."""
    if family == "integer":
        value = first * 1000 + second * 25
        grouped = f"{value:,}"
        spellings = [str(value), grouped, grouped.replace(",", "{,}"), f"{value}.00", rf"\${value}", f"x = {value}"]
        spellings += [rf"{value} \text{{ cm}}", rf"{value}^\circ", rf"\textbf{{{value}}}"]
        others = [(grouped.replace(",", r"\,"), "notation"), (f"{value} tickets", "notation")]
        return str(value), [(text, None) for text in spellings] + others
    if family == "negative":
        return f"-{first}", [(f"-{first}", None), (f"-{first}.0", None), (f"\N{MINUS SIGN}{first}", "notation")]
    if family == "fraction":
        value = Fraction(2 * first + 1, 8)
        numerator, denominator = value.as_integer_ratio()
        spellings = [
            rf"\frac{{{numerator}}}{{8}}",
            rf"\dfrac{{{2 * numerator}}}{{16}}",
            f"{numerator}/{denominator}",
            str(float(value)),
        ]
        return spellings[0], [(text, None) for text in spellings]
    if family == "radical":
        spellings = [(rf"{first}\sqrt{{3}}", None), (rf"\sqrt{{{3 * first**2}}}", None), (f"{first}√3", "notation")]
        return spellings[0][0], [*spellings, (f"{first} sqrt(3)", "notation")]
    if family == "pi":
        return rf"{first}\pi", [(rf"{first}\pi", None), (rf"{first} \cdot \pi", None), (f"{first}π", "notation")]
    if family == "polynomial":
        spellings = [f"x^2 - {first**2}", f"(x-{first})(x+{first})", f"-{first**2} + x^{{2}}"]
        return spellings[0], [*((text, None) for text in spellings), (f"x² - {first**2}", "notation")]
    if family == "equation":
        return f"{first}x-y+{second}=0", [(f"{first}x - y + {second} = 0", None)]
    if family == "point":
        return f"({first},-{second})", [(f"({first}, -{second})", None), (rf"\left({first}, -{second}\right)", None)]
    if family == "percent":
        return f"{first}.5", [(rf"{first}.5\%", "percentage"), (f"{first}.50", None)]
    return f"0.000000{first}1", [(f"0.000000{first}1", "tiny number")]


_MATH_FAMILIES = [
    *["integer"] * 3,
    "negative",
    "fraction",
    "radical",
    "pi",
    "polynomial",
    "equation",
    "point",
    "percent",
    "tiny",
]
_MATH_TEMPLATES = [
    (r"\boxed{VALUE}", ()),
    (r"After 2 steps we get $\boxed{VALUE}$.", ()),
    ("**Final answer:**\n\\[\n\\boxed{VALUE}\n\\]\nI checked it 3 times.", ()),
    (r"The final answer is $\boxed{VALUE}$. I hope it is correct.", ()),
    ("At first I got \\boxed{OTHER}.\nThat had an error, so it is \\boxed{VALUE}.", ("corrected box",)),
    ("The answer is $VALUE$.", ("no box",)),
    (r"Step 2 then gives \(VALUE\).", ("no box",)),
    ("Answer: VALUE", ("no box", "no delimiters")),
    ("<answer>VALUE</answer>", ("no box", "no delimiters")),
    ("With 2 more steps, that leaves VALUE in all.", ("no box", "no delimiters")),
]


def generate_math_cases(count, seed=0):
    rng = random.Random(seed)
    cases = []
    for _ in range(count):
        family = rng.choice(_MATH_FAMILIES)
        first, other_first = rng.sample(range(4, 40), 2)
        second = rng.randrange(1, 30)
        expected_answer, spellings = _format_math_variants(family, first, second)
        other_answer, other_spellings = _format_math_variants(family, other_first, second)
        is_correct = rng.random() < 0.6
        value, value_feature = rng.choice(spellings if is_correct else other_spellings)
        if family == "negative" and not is_correct and rng.random() < 0.5:
            value, value_feature = f"2x + {second} = {expected_answer}", "unsolved equation"
        if family == "integer" and not is_correct and rng.random() < 0.2:
            value, value_feature = rf"{expected_answer} \text{{ or more}}", "bound"
        distractor = other_answer if is_correct else expected_answer
        template, template_features = rng.choice(_MATH_TEMPLATES)
        text = template.replace("VALUE", value).replace("OTHER", distractor)
        text, reasoning_feature = add_reasoning(rng, text, rf"Perhaps \boxed{{{distractor}}}.")
        row = {"question": "?", "expected_answer": expected_answer}
        cases.append(make_case(row, text, is_correct, value_feature, reasoning_feature, *template_features))
    return cases


_OPTION_TEXTS = ["iron", "tin", "copper wire", "nickel", "Vitamin C", "zinc", "lead oxide", "cobalt", "silver", "gold"]
# X is the chosen label, Y another one, TEXT and OTHER their texts. Then: whether it chooses X, and its feature.
_BOXES = [
    *((box, True, None) for box in ["X", " X ", "{X}", "**X**", "(X)", "[X]", "X.", r"\text{X}", "$X$"]),
    *((box, True, None) for box in ["X: TEXT", "X. TEXT", "X) TEXT", "X - TEXT", r"\text{X: TEXT}"]),
    *((box, True, "formatted label") for box in [r"\textbf{X}", r"\mathrm{X}", "(X) TEXT", "Option X"]),
    *((box, False, None) for box in ["X, Y", "X/Y", r"X \text{ or } Y", "XY", "not X", "unsure"]),
    *((box, False, "several options") for box in ["X) Y)", "X. TEXT or Y. OTHER"]),
    *((box, False, "not a choice") for box in ["X^2", "25 X"]),
]
_ANSWER_LINES = [
    *((line, True, None) for line in ["X", "x", r"\text{X}"]),
    *((line, True, "formatted label") for line in ["$X$", "**X**", "(X)", "X.", "Option X", r"\boxed{X}", "X) TEXT"]),
    *((line, True, "sentence") for line in ["X because it fits", "I think it is X", "X, not Y", "It is X, not Y"]),
    ("TEXT", True, "option text"),
    *((line, False, None) for line in ["X/Y", "X, Y", "X or Y", "X and Y", "unsure"]),
    *((line, False, "several options") for line in ["(X) or (Y)", "X. TEXT or Y. OTHER", "X (or Y)"]),
    ("not X", False, "not a choice"),
]
_MCQA_TEXT_BOXES = [
    *((box, True, None) for box in ["TEXT", r"\text{TEXT}", "it is TEXT"]),
    ("TEXT or OTHER", False, None),
    *((box, False, "not a choice") for box in ["not TEXT", "TEXTs5"]),
]


def generate_mcqa_cases(mode, count, seed=0):
    rng = random.Random(seed)
    cases = []
    for _ in range(count):
        options = dict(zip("ABCDEFGHIJ", rng.sample(_OPTION_TEXTS, rng.choice([2, 4, 10])), strict=False))
        label, other_label = rng.sample(list(options), 2)
        row = {"options": [{key: text} for key, text in options.items()]}
        row["expected_answer"] = label if rng.random() < 0.7 else other_label
        if "boxed" in mode:
            answer, is_choice, feature = rng.choice(_BOXES + (_MCQA_TEXT_BOXES if mode == "lenient_boxed" else []))
            templates = [r"\boxed{ANSWER}", r"Not \boxed{Y}. So $\boxed{ANSWER}$."]
            reasoning = rf"\boxed{{{other_label}}}"
        else:
            answer, is_choice, feature = rng.choice(_ANSWER_LINES)
            templates = ["Answer: ANSWER", "Y is too soft.\nFinal answer:ANSWER\nDone."]
            if mode == "lenient_answer_colon_md":
                templates += ["**Answer:** ANSWER", "**Answer**: ANSWER", "Die Antwort ist ANSWER"]
            reasoning = f"Answer: {other_label}\n"
        template = rng.choice(templates)
        if "Antwort" in template:
            row["template_metadata"] = {"answer_prefix": "die Antwort ist"}
        elif rng.random() < 0.15:
            row["template_metadata"] = {"output_regex": r"Choice:\s*([A-Za-z])\s*"}
            template = r"Choice: ANSWER"
            answer, is_choice, feature = rng.choice(
                [
                    ("X", True, None),
                    ("x.", True, None),
                    ("X/Y", False, "several options"),
                    ("Xoo", False, "not a choice"),
                ]
            )
            reasoning = f"Choice: {other_label}."
        values = {
            "X": label,
            "Y": other_label,
            "x": label.lower(),
            "TEXT": options[label],
            "OTHER": options[other_label],
        }
        text = _fill_placeholders(template.replace("ANSWER", answer), values)
        text, reasoning_feature = add_reasoning(rng, text, reasoning)
        is_correct = is_choice and row["expected_answer"] == label
        cases.append(make_case(row, text, is_correct, feature, reasoning_feature))
    return cases


def _fill_placeholders(template, values):
    return re.sub(r"TEXT|OTHER|[XY]|\bx\b", lambda match: values[match[0]], template)


def _generate_json_value(rng, depth=0):
    scalars = [rng.randrange(2, 99), rng.randrange(99) + 0.25, rng.choice(["Oslo", "90210", "naïve"]), True]
    if depth < 2 and rng.random() < 0.3:
        if rng.random() < 0.5:
            return [_generate_json_value(rng, 2)] * 2
        return {key: _generate_json_value(rng, depth + 1) for key in rng.sample(["id", "size", "name"], 2)}
    return rng.choice(scalars)


def make_call_items(calls, has_results):
    items = []
    for index, call in enumerate(calls):
        arguments = call["arguments"] if isinstance(call["arguments"], str) else json.dumps(call["arguments"])
        items.append({"type": "function_call", "call_id": f"c{index}", "name": call["name"], "arguments": arguments})
        if has_results:
            items.append({"type": "function_call_output", "call_id": f"c{index}", "output": "{}"})
    return items + ([make_message_item("Done.")] if has_results or not calls else [])


def generate_function_call_cases(count, seed=0):
    rng = random.Random(seed)
    cases = []
    for _ in range(count):
        names = rng.sample(["search", "book", "pay"], rng.randrange(1, 4))
        expected = [{"name": name, "arguments": {"value": _generate_json_value(rng), "count": 1}} for name in names]
        first, *others = expected
        arguments = first["arguments"]
        narrow = {"name": first["name"], "arguments": {"count": 1}}
        no_arguments = {"name": first["name"], "arguments": {}}
        expected, calls, is_correct, feature = rng.choice(
            [
                (expected, expected, True, None),
                (expected, expected[::-1], True, None),
                (expected, [first | {"arguments": arguments | {"extra": 0}}, *others], True, None),
                (expected, [first | {"arguments": arguments | {"count": 1.0}}, *others], True, None),
                (expected, [first | {"arguments": arguments | {"count": "1"}}, *others], False, None),
                (expected, [first | {"arguments": arguments | {"value": None}}, *others], False, None),
                (expected, [first | {"name": first["name"].upper()}, *others], False, None),
                (expected, [first | {"arguments": '{"count": 1'}, *others], False, None),
                (expected, [narrow, *others], False, None),
                (expected, others, False, None),
                (expected, [first, *expected], False, None),
                ([], [], True, None),
                ([], expected, False, None),
                (expected, [first | {"arguments": arguments | {"count": True}}, *others], False, "boolean"),
                ([narrow, first], [first, narrow], True, "overlapping calls"),
                ([no_arguments], [first | {"arguments": "{count"}], False, "malformed arguments"),
            ]
        )
        output = make_call_items(calls, has_results=rng.random() < 0.5)
        cases.append(make_case({"expected_answers": expected}, output, is_correct, feature))
    return cases


def _infer_schema(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _infer_schema(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": _infer_schema(value[0])}
    return {"type": {bool: "boolean", int: "integer", float: "number", str: "string"}[type(value)]}


def _format_document(document, document_format):
    if document_format == "json":
        return json.dumps(document, indent=1, ensure_ascii=False)
    if document_format == "yaml":
        return "\n".join(f"{key}: {json.dumps(value)}" for key, value in document.items())
    return "\n".join(f"{key} = {json.dumps(value, separators=(', ', ' = '))}" for key, value in document.items())


# A property's schema, the format, the whole document, whether it is valid, and its feature.
_SINGLE_PROPERTY_CASES = [
    ({"type": "integer"}, "json", '{"a": 2.0}', True, None),
    ({"type": "integer"}, "json", '{"a": true}', False, None),
    ({"type": ["string", "null"]}, "yaml", "a: null", True, None),
    ({"enum": ["x", "y"]}, "json", '{"a": "z"}', False, None),
    ({"type": "string", "format": "email"}, "json", '{"a": "x"}', True, None),
    ({"type": "string", "pattern": "^[0-9]+$"}, "json", '{"a": "12b"}', False, None),
    ({"anyOf": [{"properties": {"b": {}}}, {"type": "null"}]}, "json", '{"a": {"c": 1}}', True, None),
    ({"allOf": [{"properties": {"b": {}}}, {"properties": {"c": {}}}]}, "json", '{"a": {"b": 1, "c": 1}}', True, None),
    ({"type": "array"}, "yaml", "a: [&first 1, *first]", True, None),
    ({"type": "number"}, "json", '{"a": NaN}', False, "NaN"),
    ({"multipleOf": 0.01}, "json", '{"a": 19.99}', True, "decimal multiple"),
    ({"type": "string"}, "yaml", "a: no", True, "YAML 1.2"),
    ({"type": "number"}, "yaml", "a: 1e-5", True, "YAML 1.2"),
    ({"type": "number"}, "yaml", "a: 1\na: 2", False, "YAML 1.2"),
    ({"type": "string"}, "yaml", "a: 2024-05-01", True, "date"),
    ({"type": "string"}, "toml", "a = 2024-05-01", True, "date"),
    ({"properties": {"properties": {}}}, "json", '{"a": {"properties": 1}}', True, "strict schema"),
    ({"if": {}, "then": {"properties": {"b": {}}}}, "json", '{"a": {"b": 1, "c": 2}}', True, "strict schema"),
]


def generate_structured_output_cases(count, seed=0):
    rng = random.Random(seed)
    cases = [
        make_case({"schema_str": json.dumps({"properties": {"a": schema}}), "schema_type": document_format}, *result)
        for schema, document_format, *result in _SINGLE_PROPERTY_CASES
    ]
    while len(cases) < count:
        document = {"item": _generate_json_value(rng), "owner": {"age": rng.randrange(99), "tag": "x"}}
        row = {"schema_str": json.dumps(_infer_schema(document)), "schema_type": rng.choice(["json", "yaml", "toml"])}
        invalid_documents = [
            {"item": document["item"]},
            document | {"extra": 1},
            document | {"owner": {"age": 1}},
            document | {"owner": {"age": 1, "tag": "x", "extra": 1}},
            document | {"owner": {"age": "1", "tag": "x"}},
            document | {"owner": {"age": 1.5, "tag": "x"}},
        ]
        is_valid = rng.random() < 0.6
        document = document if is_valid else rng.choice(invalid_documents)
        if rng.random() < 0.3:
            row |= {"response_mode": "tool_call", "tool_name": "save", "tool_payload_key": "data"}
            call = {"name": "save", "arguments": {"data": document}}
            calls = rng.choice([[call], [call], [call, call], [], [call | {"name": "load"}]])
            cases.append(make_case(row, make_call_items(calls, rng.random() < 0.5), is_valid and calls == [call]))
            continue
        template = rng.choice(["{}", "{}", "\n{}\n", "```\n{}\n```", "Here it is\n{}"])
        text, feature = add_reasoning(rng, template.format(_format_document(document, row["schema_type"])), "Hm.")
        cases.append(make_case(row, text, is_valid and template.strip() == "{}", feature))
    return cases


def grade_with_math_verify(case):
    """Return math-verify's verdict on the full completion, with its default extraction."""
    from math_verify import parse, verify

    expected = parse(rf"\boxed{{{case.row['expected_answer']}}}", parsing_timeout=None)
    return verify(expected, parse(case.output, parsing_timeout=None), timeout_seconds=None)
