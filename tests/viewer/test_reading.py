"""Incremental reads of logs that grow, are rewound or are corrupt, checked against a full read of the file."""

import io
import json
from dataclasses import asdict
from itertools import pairwise
from unittest.mock import patch

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.viewer_runs import add_steps, create_run_directory, make_episode
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollforge.runs import jsonl
from rollforge.runs.directory import METRICS
from rollforge.runs.jsonl_ranges import iter_coarse_to_fine
from rollforge.runs.metrics import sample_lines
from rollforge.viewer import downsampling, episode_search
from rollforge.viewer.downsampling import MAX_POINTS, DownsampledLog
from rollforge.viewer.episode_search import Query, search_episodes, to_full_episode, to_list_row
from rollforge.viewer.runs import RunIndex
from rollforge.viewer.tokens import make_token_annotator

TEXTS = st.text('aB éÉ"\\\n/語', max_size=5)
EPISODES = st.lists(
    st.builds(
        make_episode,
        step=st.integers(0, 5),
        group=st.integers(0, 1),
        task=st.sampled_from(["1", "11", 'é "1"', "語"]),
        reply=TEXTS,
        reward=st.sampled_from([None, -1.0, 0.0, 0.5, 1e-7]),
        parsed=st.booleans(),
        stop_reason=st.sampled_from(["stop", "length"]),
    ),
    max_size=30,
)
QUERIES = st.fixed_dictionaries(
    {"newest_first": st.booleans()},
    optional={
        "first_step": st.integers(0, 3),
        "last_step": st.integers(2, 6),
        "task": st.sampled_from(["1", 'é "1"', "語"]),
        "least_reward": st.sampled_from([-1, 0]),
        "most_reward": st.sampled_from([0, 0.1]),
        "outcome": st.sampled_from(["failed", "cut", "unparsed"]),
        "text": st.sampled_from(["b", "É", 'a"', "\\", "語", "role", "ll?"]),
    },
)


def search_all_pages(file, query, format_episode, is_ordered=True):
    """Follow the search cursor to the end, and return all the items and the number of corrupt lines."""
    items = []
    cursor = None
    damaged_count = 0
    while True:
        result = search_episodes(file, Query(**query, cursor=cursor), format_episode, 2, is_ordered=is_ordered)
        items += result.items
        cursor = result.cursor
        damaged_count += result.damaged
        if cursor is None:
            return items, damaged_count


def is_expected_match(episode, query):
    texts = [message["content"] for message in episode.messages] + [episode.error or ""]
    outcomes = {
        None: True,
        "failed": episode.reward is None,
        "unparsed": episode.reward is not None and not episode.parsed,
        "cut": episode.reward is not None and episode.stop_reason != "stop",
    }
    return (
        query.get("first_step", 0) <= episode.step <= query.get("last_step", 9)
        and query.get("task", episode.task_id) == episode.task_id
        and ("least_reward" not in query or (episode.reward is not None and episode.reward >= query["least_reward"]))
        and ("most_reward" not in query or (episode.reward is not None and episode.reward <= query["most_reward"]))
        and outcomes[query.get("outcome")]
        and any(query.get("text", "").lower() in text.lower() for text in texts)
    )


@given(st.lists(st.binary(max_size=40).map(lambda line: line.replace(b"\n", b"") + b"\n")), st.integers(1, 50))
def test_blocks_contain_each_complete_line_once(lines, size):
    content = b"".join(lines)
    file = io.BytesIO(content + b'{"half writ')
    end = len(file.getvalue())
    with patch.object(jsonl, "BLOCK_BYTES", size):
        assert b"".join(block for block, _ in jsonl.iter_blocks(file, 0, end)) == content
        assert b"".join(reversed([block for block, _ in jsonl.iter_blocks_reversed(file, 0, end)])) == content


@given(EPISODES, st.lists(QUERIES, min_size=5, max_size=5), st.booleans(), st.booleans(), st.integers(50, 2000))
def test_search_matches_reference_filter(stored, queries, is_ordered, is_compact, size):
    if is_ordered:
        stored = sorted(stored, key=lambda episode: episode.step)
    for index, episode in enumerate(stored):
        episode.sample = index
        episode.error = "Error: boom" if episode.reward is None else None
    lines = [orjson.dumps(episode) if is_compact else json.dumps(asdict(episode)).encode() for episode in stored]
    file = io.BytesIO(b"".join(line + b"\n" for line in lines) + orjson.dumps(make_episode(step=5))[:60])
    with patch.object(jsonl, "BLOCK_BYTES", size):
        for query in queries:
            expected = [episode.sample for episode in stored if is_expected_match(episode, query)]
            expected = [(sample, sum(map(len, lines[:sample])) + sample) for sample in expected]
            result = search_all_pages(file, query, lambda episode: (episode["sample"], episode["place"]), is_ordered)
            assert result == (expected[:: -1 if query["newest_first"] else 1], 0)


class ByteCountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size):
        self.bytes_read += len(data := super().read(size))
        return data

    def readline(self, size):
        self.bytes_read += len(data := super().readline(size))
        return data


@pytest.mark.parametrize(
    ("query", "step"), [({}, 0), ({"newest_first": True}, 4999), ({"first_step": 3210, "last_step": 3210}, 3210)]
)
def test_one_page_reads_small_fraction_of_long_log(query, step):
    file = ByteCountingFile(b"".join((orjson.dumps(make_episode(step)) + b"\n") * 10 for step in range(5000)))
    assert search_episodes(file, Query(**query), to_list_row, 100, is_ordered=True).items[0]["step"] == step
    assert file.bytes_read < len(file.getvalue()) / 50


def test_step_search_does_not_reread_huge_line_repeatedly():
    stored = [make_episode(1), make_episode(2, reply="-" * 3_000_000), make_episode(2, sample=1), make_episode(3)]
    file = ByteCountingFile(b"".join(orjson.dumps(episode) + b"\n" for episode in stored))
    result, _ = search_all_pages(file, {"first_step": 2, "last_step": 2}, to_list_row)
    assert [(episode["step"], episode["sample"]) for episode in result] == [(2, 0), (2, 1)]
    assert file.bytes_read < 6 * len(file.getvalue())
    assert (
        search_all_pages(file, {"first_step": 2, "last_step": 2, "held": f"[{result[0]['place']}]"}, to_list_row)[0]
        == result[1:]
    )


def test_reverse_search_passes_huge_line_in_one_slice(monkeypatch):
    monkeypatch.setattr(episode_search, "SLICE_SECONDS", 0)
    file = io.BytesIO(b"".join(orjson.dumps(make_episode(reply=reply)) + b"\n" for reply in ("Yes.", "-" * 3_000_000)))
    assert search_episodes(file, Query(newest_first=True), to_list_row, 100, is_ordered=True).items


def test_near_search_reads_only_lines_around_offset(monkeypatch):
    monkeypatch.setattr(episode_search, "_NEAR_BYTES", 0)
    monkeypatch.setattr(episode_search, "_NEAR_LINES", 20)
    file = ByteCountingFile(
        b"".join(orjson.dumps(make_episode(0, index // 4, index % 4)) + b"\n" for index in range(20_000))
    )
    row = search_episodes(file, Query(newest_first=True), to_list_row, 1, is_ordered=False).items[0]
    result, _ = search_all_pages(file, {"group": row["group"], "near": row["place"]}, to_list_row, is_ordered=False)
    assert [episode["sample"] for episode in result] == [0, 1, 2, 3]
    assert file.bytes_read < len(file.getvalue()) / 50


def test_search_without_matches_stops_at_deadline_and_reports_progress(monkeypatch):
    monkeypatch.setattr(episode_search, "SLICE_SECONDS", 0)
    file = io.BytesIO((orjson.dumps(make_episode()) + b"\n") * 5000)
    result = search_episodes(file, Query(text="absent"), to_list_row, 100, is_ordered=True)
    assert not result.items
    assert 0 < result.searched < 0.2
    assert result.searched == pytest.approx(result.cursor / len(file.getvalue()))


@pytest.mark.parametrize("newest_first", [False, True])
def test_corrupt_and_overlong_lines_are_counted_and_skipped(monkeypatch, newest_first):
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 1000)
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", 100)
    invalid_lines = [b"\xff\xfe", b"[1]", b"{}", b'{"reward": "high"}', b'{"reward": 1, "messages": 3}', b"[" * 900]
    invalid_lines += [b'{"reward": 1, "task_id": {"innerHTML": "x"}}', orjson.dumps(make_episode(reply="long" * 5000))]
    invalid_lines += [b'{"reward": 1, "answer": ' + b"[" * 300 + b"]" * 300 + b"}"]
    valid_lines = [orjson.dumps(make_episode(step)) for step in (1, 2)]
    file = io.BytesIO(b"\n".join([valid_lines[0], *invalid_lines, b"", valid_lines[1], b""]))
    rows, damaged_count = search_all_pages(file, {"newest_first": newest_first}, to_full_episode)
    assert sorted(row["step"] for row in rows) == [1, 2]
    assert damaged_count >= len(invalid_lines)
    assert [row["step"] for row in search_all_pages(file, {"first_step": 2}, to_full_episode)[0]] == [2]


def test_tool_argument_named_sequences_does_not_truncate_episode():
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "align", "arguments": {"n": 7, "sequences": ["GATTACA"]}},
    }
    stored = asdict(make_episode(messages=[{"role": "assistant", "content": "", "tool_calls": [call]}]))
    without_tokens = {name: value for name, value in stored.items() if name != "sequences"}
    file = io.BytesIO(b"".join(orjson.dumps(episode) + b"\n" for episode in (stored, without_tokens)))
    assert [row["reply"] for row in search_all_pages(file, {"text": "gattaca"}, to_list_row)[0]] == [
        "align 7 GATTACA"
    ] * 2


def test_curves_reset_when_log_is_rewound_and_regrown(tmp_path):
    run_directory = add_steps(create_run_directory(tmp_path / "run"), [1, 2])
    curves = DownsampledLog()
    checkpoint = run_directory.get_log_lengths()

    def read_losses():
        with (run_directory.path / METRICS).open("rb") as file:
            curve = curves.read_next_chunk(file).get_curves()["loss"]
        return list(zip(curve["steps"], curve["values"], strict=True))

    add_steps(run_directory, [3], loss=0.03)
    with (run_directory.path / METRICS).open("ab") as file:
        file.write(b'{"step": 4, "loss": 0.0')
    assert read_losses() == [(1, 0.01), (2, 0.01), (3, 0.03)]
    run_directory.rewind_logs(checkpoint)
    add_steps(run_directory, [3, 4], loss=0.07)
    assert read_losses() == [(1, 0.01), (2, 0.01), (3, 0.07), (4, 0.07)]
    assert curves.damaged_lines == 0


@given(st.integers(0, 70), st.integers(1, 5))
def test_coarse_to_fine_yields_each_item_once_and_endpoints_first(count, stride):
    offsets = range(3, 3 + count, stride)
    order = list(iter_coarse_to_fine(offsets))
    assert sorted(order) == list(offsets)
    assert {*order[:2]} == {*offsets[:1], *offsets[-1:]}


@given(st.integers(0, 400))
def test_sampled_lines_are_ordered_and_include_both_ends(count):
    lines = [b"%03d\n" % index for index in range(count)]
    result = sample_lines(io.BytesIO(b"".join(lines) + b"half"), 8, 5)
    assert result == sorted(set(result) & set(lines))
    assert (len(result), result[:5], result[-5:]) == (min(count, 45), lines[:5], lines[-5:])


def test_downsampling_spans_log_on_first_read_and_converges_to_exact_result(monkeypatch):
    monkeypatch.setattr(downsampling, "FIRST_READ_BYTES", 50_000)
    monkeypatch.setattr(downsampling, "LATER_READ_BYTES", 200_000)
    values = {step: 500.0 if step == 7777 else step % 7 for step in range(1, 20_001)}
    lines = [orjson.dumps({"step": step, "x": x, "note": "text"}) + b"\n" for step, x in values.items()]
    file = ByteCountingFile(b"".join(lines[:15_000]))
    log = DownsampledLog()
    coarse = log.read_next_chunk(file).get_curves()["x"]
    assert (coarse["steps"][0], coarse["ends"][-1]) == (1, 15_000)
    assert max(later - earlier for earlier, later in pairwise(coarse["steps"])) < 4000
    assert log.fraction_read < 0.2
    assert file.bytes_read < len(file.getvalue()) / 4
    file = io.BytesIO(b"".join(lines))  # the log grows between reads
    while log.read_next_chunk(file).fraction_read < 1:
        pass
    (curve,) = log.get_curves().values()
    assert MAX_POINTS / 2 <= len(curve["steps"]) <= MAX_POINTS + 1
    buckets = [range(int(first), int(last) + 1) for first, last in zip(curve["steps"], curve["ends"], strict=True)]
    assert [step for bucket in buckets for step in bucket] == list(values)
    assert curve["highs"] == [max(map(values.get, bucket)) for bucket in buckets]
    assert curve["values"] == pytest.approx(
        [sum(map(values.get, bucket)) / len(bucket) for bucket in buckets], rel=1e-5
    )
    zoomed = DownsampledLog(7776, 7778).read_next_chunk(file).read_next_chunk(file)
    assert zoomed.get_curves()["x"] == {"steps": [*range(7775, 7780)], "values": [5, 6, 500, 1, 2]}


def test_non_finite_value_is_dropped_without_affecting_others():
    values = [1, None, float("nan"), float("inf"), -float("inf"), 1e308, "text", 2]
    lines = "".join(json.dumps({"step": step, "x": x, "y": step}) + "\n" for step, x in enumerate(values))
    log = DownsampledLog().read_next_chunk(io.BytesIO(lines.encode()))
    assert log.get_curves() == {
        "x": {"steps": [0, 7], "values": [1, 2]},
        "y": {"steps": [*range(8)], "values": [*range(8)]},
    }
    assert (log.not_finite, log.damaged_lines) == ({"x": 5}, 0)


def make_byte_level_tokenizer():
    tokenizer = Tokenizer(
        models.BPE({symbol: index for index, symbol in enumerate(pre_tokenizers.ByteLevel.alphabet())}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def make_word_level_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({"▁Es": 0, "▁sí": 1, "▁語": 2}, "▁Es"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def decode_pieces(run_directory, token_ids):
    (run,) = RunIndex(str(run_directory)).by_name.values()
    sequence = {"token_ids": token_ids, "trained": [1] * len(token_ids), "logprobs": [-1.0] * len(token_ids)}
    annotate = make_token_annotator(run, "episodes.jsonl")
    return annotate(asdict(make_episode()) | {"sequences": [sequence]})["sequences"][0]["pieces"]


@pytest.mark.parametrize("make_tokenizer", [make_byte_level_tokenizer, make_word_level_tokenizer])
def test_token_pieces_concatenate_to_original_text(tmp_path, make_tokenizer):
    tokenizer = make_tokenizer()
    run_directory = create_run_directory(tmp_path / "run")
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(run_directory.path / "tokenizer.json"))
    token_ids = [*tokenizer.encode("Es sí 語<end>").ids, 9999]
    result = decode_pieces(run_directory.path, token_ids)
    assert (len(result), "".join(result)) == (len(token_ids), "Es sí 語<end>[9999]")


@pytest.mark.parametrize(
    ("settings", "log", "fields", "was_trained"),
    [
        ({}, "episodes", {"advantage": 0.0}, True),
        ({}, "episodes", {}, False),  # its group was replaced
        ({"skip_cut_replies": True}, "episodes", {"advantage": 1.0, "stop_reason": "length"}, False),
        ({"teacher": "big"}, "episodes", {}, True),
        ({"teacher": "big"}, "episodes", {"reward": None}, False),
        ({"teacher": "big"}, "eval_episodes", {}, False),
    ],
)
def test_was_trained_depends_on_advantage_settings_and_log(tmp_path, settings, log, fields, was_trained):
    (run,) = RunIndex(str(create_run_directory(tmp_path, **settings).path)).by_name.values()
    assert make_token_annotator(run, f"{log}.jsonl")(asdict(make_episode(**fields)))["was_trained"] == was_trained


def test_tokenizer_outside_root_directory_is_not_loaded(tmp_path):
    (tmp_path / "outside").mkdir()
    make_word_level_tokenizer().save(str(tmp_path / "outside/tokenizer.json"))
    local = create_run_directory(tmp_path / "local", model=str(tmp_path / "outside")).path
    (local / "model").symlink_to(tmp_path / "outside")
    (local / "tokenizer.json").write_text("damaged")
    assert decode_pieces(local, [0, 1]) is None
