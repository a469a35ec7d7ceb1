"""Generates completions with known rewards for the rule-based training environments. See grader_cases.py."""

import json
import random

from support.grader_cases import Case, add_reasoning, make_call_items, make_case

_WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "islet", "juniper"]


def _sample_text_cases(build_variants, count):
    """Return `count` cases. `build_variants(rng)` returns a row, and its (completion, reward, feature) variants."""
    rng = random.Random(0)
    cases = []
    while len(cases) < count:
        row, variants = build_variants(rng)
        for text, reward, feature in variants:
            text, reasoning_feature = add_reasoning(rng, text, rng.choice(variants)[0])
            cases.append(Case(row, text, reward, frozenset(filter(None, [feature, reasoning_feature]))))
    return cases


def generate_tool_call_cases(count, agent_prefix=""):
    """Return cases for the default agent, or for the agent with `agent_prefix`."""
    rng = random.Random(0)
    threshold = {"swe_pivot_": 0.0, "search_pivot_": 0.3}.get(agent_prefix, 0.1)
    is_f1 = agent_prefix == "parallel_tool_calls_"
    agent = {"agent_ref": {"name": f"{agent_prefix}single_step_tool_use_with_argument_comparison_agent"}}
    cases = []
    while len(cases) < count:
        words = rng.sample(_WORDS, 10)
        price = rng.randrange(99)
        arguments = {"id": words[0], "query": " ".join(words[:5]), "n": 1, "price": float(price), "tags": [{"a": None}]}
        call = {"name": "find", "arguments": arguments}
        other_call = {"name": "stop", "arguments": {}}
        items = make_call_items([call, other_call], False)
        single_row = agent | {"expected_action": items[0]}
        shared_count = rng.randrange(6)
        query = " ".join(words[:shared_count] + words[5 + shared_count :]).upper()
        for change, reward, feature in [
            ({}, 1, None),
            ({"id": words[0].upper()}, 0, None),
            ({"query": query}, shared_count / 10 >= threshold, None),
            ({"query": words[0]}, 0, None),
            ({"price": price + 1e-7}, 1, None),
            ({"price": price + 1e-5}, 0, None),
            ({"price": price}, 1, "number type"),
            ({"price": 10**400}, 0, None),
            ({"n": True}, 0, "boolean"),
            ({"n": "1"}, 0, None),
            ({"tags": []}, 0, None),
            ({"tags": [{"a": 0}]}, 0, None),
            ({"extra": 1}, 0, None),
        ]:
            output = make_call_items([call | {"arguments": arguments | change}], False)
            cases.append(make_case(single_row, output, reward, feature))
        batch_row = agent | {"expected_action": {"type": "function_call_batch", "calls": items}}
        message_row = agent | {"expected_action": {"type": "message", "content": "Hello."}}
        malformed_items = make_call_items([call, other_call | {"arguments": "{"}], False)
        cases += [
            Case(single_row, items, 2 / 3 if is_f1 else 1, frozenset()),
            Case(batch_row, items[:1], 2 / 3 if is_f1 else 0, frozenset()),
            make_case(single_row, malformed_items, 0, "malformed arguments"),
            make_case(single_row, "I cannot.", 0),
            make_case(batch_row, items[::-1], 1),
            make_case(message_row, words[0], 1),
            make_case(message_row, items, 0),
            make_case(message_row, "<think>Let me", 0, "reasoning"),
        ]
    return cases


def _build_calendar_variants(rng):
    def format_time(minutes, is_twelve_hour=False):
        hour, minute = divmod(minutes, 60)
        suffix = f":{minute:02}" if minute else ""
        return f"{hour % 12 or 12}{suffix}{'am' if hour < 12 else 'pm'}" if is_twelve_hour else f"{hour}:{minute:02}"

    start = 600 + 15 * rng.randrange(16)
    duration = rng.choice([30, 45, 60])
    end = start + duration
    constraint, invalid_shift = rng.choice(
        [
            (f"at {format_time(start, True)}", 1),
            (f"after {format_time(start, True)}", -1),
            (f"before {format_time(end, True)}", 1),
            (f"between {format_time(start, True)} and {format_time(end, True)}", rng.choice([-1, 1])),
        ]
    )
    window = {"min_time": "09:00", "max_time": "17:00"}
    state = {
        "0": window | {"event_id": 0, "duration": duration, "constraint": constraint},
        "1": window | {"event_id": 1, "duration": 30, "constraint": None},
    }
    first = {"event_id": 0, "event_name": "Tea", "start_time": format_time(start), "duration": duration}
    second = {"event_id": 1, "start_time": format_time(end + 30), "duration": 30}
    schedules = [
        ([first, second], 1, None),
        ([second, first | {"start_time": format_time(start, True)}], 1, None),
        ([first, second | {"start_time": format_time(end)}], 1, None),
        ([first, second | {"start_time": format_time(end - 1)}], 0, None),
        ([first, second | {"start_time": "16:31"}], 0, None),
        ([first, second | {"start_time": "8:59"}], 0, None),
        ([first | {"start_time": format_time(start + invalid_shift)}, second], 0, None),
        ([first | {"duration": duration - 15}, second], 0, None),
        ([first], 0, None),
        ([first, second | {"event_id": 2}], 0, None),
        ([first, second | {"start_time": None}], 0, None),
        ([first, second, second], 0, "duplicate event"),
        ([first, second | {"start_time": "4:30 PM"}], 1, "time notation"),
        ([first, second | {"start_time": "15:75"}], 0, "time notation"),
    ]
    template = rng.choice(["%s", "Your calendar [updated]:\n```json\n%s\n```\nAnything else?"])
    variants = [(template % json.dumps(events), reward, feature) for events, reward, feature in schedules]
    return {"exp_cal_state": state}, [*variants, ("Done.", 0, None)]


def _build_format_variants(rng):
    count = rng.randrange(2, 5)
    if rng.random() < 0.5:
        verifier = {"type": "regex", "verify_regex": [r"^\d+\. ", r"^- "], "verify_min_matches": count}
        lines = [f"{rng.choice(['-', '1.'])} {word}" for word in rng.sample(_WORDS, count)]
        return {"verifier": verifier}, [
            ("\n".join(["Here:", *lines]), 1, None),
            ("\n".join(lines[1:]), 0, None),
            (" ".join(lines), 0, None),
        ]
    markers = [f"[ref:{index}]" for index in range(count)]
    verifier = {"type": "string_match", "patterns": [r"\[ref:\d+\]"], "expected_markers": markers}
    text = " and ".join(rng.sample(markers, count))
    return {"verifier": verifier}, [(text, 1, None), (markers[0], 0, None), (f"{text} [ref:9]", 0, None)]


def _build_string_match_variants(rng):
    word, other = rng.sample(_WORDS, 2)
    number = rng.randrange(1000, 9999)
    expected, answers = rng.choice(
        [
            (word, [(word.upper(), 1, None), (f'"{word}"', 1, None), (rf"\textbf{{{word}}}", 1, None)]),
            (word, [(f"{word}!", 1, None), (other, 0, None), (f"m{word}", 0, "units")]),
            (str(number), [(f"{number:,}", 1, None), (f"{number}.0", 1, None), (f"${number}", 1, None)]),
            (str(number), [(str(number + 1), 0, "different integer"), (str(2 * number), 0, None)]),
            (f"{number}.5", [(f"{number}.6", 0.98, None), (f"{number}.50", 1, None), (f"-{number}.5", 0, None)]),
            (f"{number} km", [(str(number), 1, "omitted unit"), (f"{number} kg", 0, "units")]),
            (f"{number}%", [(str(number), 1, "omitted unit"), (rf"{number}\%", 1, None)]),
            (f"{word}, {other}", [(f"{word}; {other}", 1, None), (f"{other}, {word}", 0, None)]),
            (f"{word}, {other}", [(f"{word} and {other}", 1, "list")]),
            ("5!", [("5", 1, None), ("120", 0, None)]),
            ("12", [("1,2", 0, "list"), ("12°", 1, "omitted unit")]),
            ("New York, Ohio", [("NY, OH", 1, None), ("NJ, OH", 0, None)]),
        ]
    )
    mode, template, format_feature = rng.choice(
        [
            ("final_answer", "Answer: none\nOn reflection:\nFinal answer: %s.", None),
            ("final_answer", r"It is \boxed{%s}.", None),
            ("final_answer", "**Answer:** %s", "Markdown"),
            ("boxed", r"\boxed{none} or rather \boxed{\text{%s}}", None),
            ("last_line", "Let me see.\n%s\n", None),
            ("full_response", " %s\n", None),
        ]
    )
    is_case_sensitive = rng.random() < 0.1
    if is_case_sensitive:
        answers = [(expected, 1, None), (f"{expected.swapcase()}?", 0, None)]
    row = {"expected_answer": expected, "extraction_mode": mode, "case_sensitive": is_case_sensitive}
    return row, [(template % answer, reward, format_feature or feature) for answer, reward, feature in answers]


def _build_equivalence_rule_variants(rng):
    words = rng.sample(_WORDS, 6)
    text = " ".join(words)
    variants = [(text.upper(), 1, None), ("\n ".join(words), 1, None), (f"{text}.", 0, None), (text[6:], 0, None)]
    return {"expected_answer": text}, variants


def _build_nvarc_variants(rng):
    grid = [rng.sample(range(10), 3) for _ in range(rng.randrange(2, 4))]
    text = "\n".join(" ".join(map(str, line)) for line in grid)
    return {"test_input": grid, "expected_output": grid}, [
        (rf"Rule 1 gives \boxed{{{text}}}", 1, None),
        (f"The grid:\n{text}", 1, None),
        ("\\boxed{" + json.dumps(grid).replace("], ", "],\n") + "}", 1, None),
        (rf"\boxed{{{text[:-2]}}}", 0, None),
        (rf"\boxed{{{text.replace(' ', '')}}}", 0, None),
        (rf"\boxed{{{text[::-1]} 0}}", 0, None),
        (rf"\boxed{{{text.replace(' ', ',')}}}", 1, "commas"),
        (f"\\boxed{{1 2}} is wrong.\n\\boxed{{{text}}}", 1, "corrected box"),
    ]


def generate_nvarc_program_cases():
    row = {"test_input": [[1, 2], [3, 4]], "expected_output": [[2, 1], [4, 3]], "agent_mode": "inductive"}
    program = "def transform(grid):\n    print(grid)\n    return [line[::-1] for line in grid]\n"
    numpy_program = "import numpy\ndef transform(grid):\n    return numpy.fliplr(grid)\n"
    return [
        make_case(row, f"```python\n{program}```", 1),
        make_case(row, program, 1),
        make_case(row, f"```\n{numpy_program}```", 1),
        make_case(row, "```python\ndef transform(grid):\n    return grid\n```", 0),
        make_case(row, "```python\ndef transform(grid):\n    raise SystemExit\n```", 0),
        make_case(row, "2 1\n4 3", 0),
        make_case(row, f"```python\n{program}```\nUse:\n```python\ntransform([[1]])\n```", 1, "usage example"),
    ]


def _build_terminus_variants(rng):
    keystrokes = [f"cat {word}/{word}.txt\n" for word in rng.sample(_WORDS, 3)]
    if rng.random() < 0.5:
        harness, flag, options = "terminus_1", "is_task_complete", {"is_blocking": True, "timeout_sec": 2}
        batch = {"state_analysis": "a", "explanation": "b"}
    else:
        harness, flag, options = "terminus_2", "task_complete", {}
        batch = {"analysis": "a", "plan": "b"}
    commands = [options | {"keystrokes": keys} for keys in keystrokes]
    batch |= {"commands": commands, flag: rng.random() < 0.5}
    changes = [
        ({}, 1),
        ({"commands": [options | {"keystrokes": "".join(keystrokes) + "ls\n"}]}, 1),
        ({"commands": commands[:1]}, 0),
        ({"commands": []}, 0),
        ({"commands": [command | {"extra": 1} for command in commands]}, 0),
        ({flag: not batch[flag]}, int(not batch[flag])),
        ({flag: 1}, 0),
    ]
    variants = [(json.dumps(batch | change), reward, None) for change, reward in changes]
    row = {"expected_answer": json.dumps(batch), "metadata": {"harness": harness}}
    return row, [*variants, (f"```json\n{json.dumps(batch)}\n```", 0, None)]


_VARIANT_BUILDERS = {
    "calendar": _build_calendar_variants,
    "equivalence_rule": _build_equivalence_rule_variants,
    "format": _build_format_variants,
    "nvarc": _build_nvarc_variants,
    "string_match": _build_string_match_variants,
    "terminus": _build_terminus_variants,
}
TEXT_ENVIRONMENTS = list(_VARIANT_BUILDERS)


def generate_text_cases(env, count):
    """Return at least `count` cases for one of `TEXT_ENVIRONMENTS`."""
    return _sample_text_cases(_VARIANT_BUILDERS[env], count)


def generate_xml_and_csv_cases():
    """Return cases for `structured_output`."""

    def make_object(**properties):
        return {"type": "object", "properties": properties}

    integer, string = {"type": "integer"}, {"type": "string"}
    pet = make_object(name=string, age=integer, tame={"type": "boolean"}, tags={"type": "array", "items": string})
    document = "<pet><name>%s</name><age>%s</age><tame>True</tame><tags>%s</tags></pet>"
    table = {"type": "array", "items": make_object(name=string, size={"type": ["number", "null"]})}
    optional_integer = {"anyOf": [integer, {"type": "null"}]}
    records = [
        ("xml", make_object(pet=pet), document % ("7", 3, "<tag>a</tag><tag>b</tag>"), 1, None),
        ("xml", make_object(pet=pet), '<?xml version="1.0"?>' + document % ("", 3, "<tag>a</tag>"), 1, None),
        ("xml", make_object(pet=pet), document % ("Miso", 3, ""), 1, None),
        ("xml", make_object(pet=pet), document % ("Miso", "3.5", ""), 0, None),
        ("xml", make_object(pet=pet), document % ("Miso", "", ""), 0, None),
        ("xml", make_object(pet=pet), document % ("<first>Miso</first>", 3, ""), 0, None),
        ("xml", make_object(pet=pet), (document % ("Miso", 3, ""))[:-1], 0, None),
        ("xml", make_object(pet=pet), '<!DOCTYPE pet [<!ENTITY a "b">]>' + document % ("&a;", 3, ""), 0, None),
        ("xml", pet, document % ("Miso", 3, ""), 1, "XML root"),
        ("xml", make_object(a=optional_integer), "<a>3</a>", 1, "union type"),
        ("xml", make_object(a=optional_integer), "<a>b</a>", 0, None),
        ("xml", make_object(a={"type": "number"}), "<a>nan</a>", 0, "NaN"),
        ("csv", table, 'name,size\n"a, b",1.5\r\n7,\n', 1, None),
        ("csv", table, "name,size\na,big", 0, None),
        ("csv", table, "name\na", 0, None),
        ("csv", table, "name,size\na,1,2", 0, None),
        ("csv", table, "```csv\nname,size\na,1\n```", 0, None),
        ("csv", table, "name,size\na", 0, "CSV shape"),
        ("csv", table, "I cannot do that.", 0, "CSV shape"),
        ("csv", table["items"], "name,size\na,1", 1, "CSV record"),
    ]
    return [
        make_case({"schema_str": json.dumps(schema), "schema_type": document_format}, *result)
        for document_format, schema, *result in records
    ]
