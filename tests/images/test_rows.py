"""Images in rows and messages: every source, every layout, the limits, and the store."""

import base64
import json
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from support.language_jobs import write_rows
from support.vision_models import encode_data_url, encode_image, make_image

from rollforge import load_images
from rollforge.config.rollout import PromptSettings
from rollforge.data.conversations import parse_conversations
from rollforge.data.messages import build_prompt_messages
from rollforge.data.rows import read_fields
from rollforge.envs.tools import MAX_RESULT_CHARACTERS, format_tool_result
from rollforge.errors import InputError
from rollforge.images import references
from rollforge.images.references import MAX_IMAGES, REFERENCE, store_image
from rollforge.images.store import ImageStore, compute_image_hash

IMAGE, OTHER_IMAGE = make_image(10), make_image(11)
PNG = encode_image(IMAGE)
DATA_URL = encode_data_url(IMAGE)


def read_prompt(source, columns=None, template=None):
    ((location, row),) = read_fields(source if isinstance(source, str) else [source], columns or {})
    return build_prompt_messages(row, location, None, template)


def assert_content(content, expected_text, *expected_images):
    """Assert that `content` is `expected_text`, with one of `expected_images` at each # in it."""
    assert REFERENCE.sub("#", content) == expected_text
    assert [image.tobytes() for image in load_images(content)] == [image.tobytes() for image in expected_images]


def make_user_row(*parts, **fields):
    return {"prompt": [{"role": "user", "content": list(parts)}], **fields}


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/a.png").write_bytes(PNG)


@pytest.mark.parametrize(
    "source",
    [
        IMAGE,
        PNG,
        DATA_URL,
        base64.b64encode(PNG).decode(),
        "data/a.png",
        Path("data/a.png"),
        {"bytes": PNG, "path": "original.png"},
        np.asarray(IMAGE),
        encode_image(IMAGE, "BMP"),
    ],
    ids=lambda source: type(source).__name__,
)
def test_image_field_starts_first_user_message(source):
    for fields in ({"image": source}, {"Images": [source]}):
        assert_content(read_prompt({"prompt": "What?", **fields})[0]["content"], "#What?", IMAGE)


def test_path_is_relative_to_data_file():
    Path("data/tasks.csv").write_text('prompt,images\nWhat?,"[""a.png"", ""a.png""]"\n')
    assert_content(read_prompt("data/tasks.csv")[0]["content"], "##What?", IMAGE, IMAGE)
    write_rows("data/tasks.jsonl", [{"question": "What?", "picture": "a.png"}])
    assert_content(read_prompt("data/tasks.jsonl", {"image": "picture"})[0]["content"], "#What?", IMAGE)


def test_field_equal_to_path_stays_text():
    ((_, row),) = read_fields([dict.fromkeys(("id", "image"), "data/a.png")], {})
    assert row["id"] == "data/a.png"


def test_parquet_row_in_trl_layout():
    parts = [{"type": "text", "text": "Is"}, {"type": "image", "text": None}, {"type": "text", "text": "red?"}]
    row = make_user_row(*parts, images=[{"bytes": PNG, "path": None}])
    parquet.write_table(pa.Table.from_pylist([row]), "data/tasks.parquet")
    assert_content(read_prompt("data/tasks.parquet")[0]["content"], "Is#red?", IMAGE)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": IMAGE},
        {"type": "image", "path": "data/a.png"},
        {"type": "image_url", "image_url": {"url": DATA_URL, "detail": "auto"}},
        {"type": "input_image", "image_url": DATA_URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA_URL.split(",")[1]}},
        {"image": "data/a.png"},
    ],
)
def test_image_part_keeps_its_position(part):
    row = make_user_row({"type": "text", "text": "A"}, part, {"type": "text", "text": "B"})
    assert_content(read_prompt(row)[0]["content"], "A#B", IMAGE)


def test_tags_and_template_place_images():
    row = {"prompt": "<image> or <image>?", "images": [IMAGE, OTHER_IMAGE]}
    assert_content(read_prompt(row)[0]["content"], "# or #?", IMAGE, OTHER_IMAGE)
    messages = read_prompt({"prompt": "What?", "image": IMAGE}, template="{prompt} {image}")
    assert_content(messages[0]["content"], "What? #", IMAGE)


def test_both_sides_of_pair_have_the_image():
    question = {"from": "human", "value": "<image>\nWhat?"}
    sides = {name: [question, {"from": "gpt", "value": name}] for name in ("chosen", "rejected")}
    ((location, row),) = read_fields([{"image": IMAGE, "prompt": [question], **sides}], {})
    conversations = parse_conversations(row, location, PromptSettings(model="unused"))
    assert len(conversations) == 2
    for conversation in conversations:
        assert_content(conversation.messages[0]["content"], "#\nWhat?", IMAGE)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    (image,) = load_images(store_image(encode_image(IMAGE, exif=exif)))
    assert image.tobytes() == IMAGE.transpose(Image.Transpose.ROTATE_270).tobytes()


def make_oversized_png():
    header = b"IHDR" + struct.pack(">II", 8500, 8500) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"image": "missing.png"}, "field 'image': the image 'missing.png' is neither"),
        ({"Images": ["000123"]}, "the image '000123' is neither"),
        (make_user_row({"type": "image", "text": "", "image": "cat.png"}), "the image 'cat.png' is neither"),
        ({"image": "http://127.0.0.1:1/a.png"}, "URLs are never fetched"),
        ({"image": "data:image/png;base64,!"}, "not valid base64"),
        ({"image": b"%!PS-Adobe-3.0"}, "not an image in one of the formats"),
        ({"image": PNG[:200]}, "cannot be decoded"),
        ({"image": make_oversized_png()}, "8500 x 8500"),
        ({"image": encode_image(IMAGE, "GIF", save_all=True, append_images=[OTHER_IMAGE])}, "several frames"),
        ({"image": Image.new("I;16", (4, 4))}, "Convert it to 8 bits"),
        ({"images": [PNG] * (MAX_IMAGES + 1)}, f"at most {MAX_IMAGES} images"),
        ({"image": IMAGE, "images": [OTHER_IMAGE]}, "both 'image' and 'images'"),
        ({"image": IMAGE, "screenshot": OTHER_IMAGE}, "field 'screenshot' holds media"),
        ({"prompt": "<image><image>", "image": IMAGE}, "2 <image> tags, but 1 images"),
        (make_user_row({"type": "image"}), "1 image parts without data, but 0 images"),
        ({"prompt": [{"role": "assistant", "content": [{"type": "image", "image": IMAGE}]}]}, "generates only text"),
    ],
)
def test_invalid_image_is_rejected(row, error):
    with pytest.raises(InputError, match=error):
        read_prompt({"prompt": "What?"} | row)


def test_changed_file_is_detected():
    Path("changing.png").write_bytes(encode_image(make_image(12)))
    content = read_prompt({"prompt": "What?", "image": "changing.png"})[0]["content"]
    Path("changing.png").write_bytes(PNG)
    with pytest.raises(InputError, match=r"changing\.png was changed or deleted"):
        load_images(content)


def test_tool_result_keeps_images_beyond_character_limit():
    assert_content(format_tool_result(["A", IMAGE, {"type": "text", "text": "B"}]), "A#B", IMAGE)
    assert_content(format_tool_result({"view": IMAGE}), '{"view": "#"}', IMAGE)
    text = "x" * (MAX_RESULT_CHARACTERS - 5)
    assert_content(format_tool_result([text, IMAGE, "end"]), f"{text}\n[3 more characters are cut]#", IMAGE)
    assert format_tool_result([{"type": "image", "url": "a.png"}]) == '[{"type": "image", "url": "a.png"}]'


def test_tool_result_accepts_file_bytes_and_keeps_fields_beside_an_image():
    assert_content(format_tool_result(PNG), "#", IMAGE)
    assert_content(format_tool_result({"caption": "x", "image": IMAGE}), '#{"caption": "x"}', IMAGE)
    assert_content(format_tool_result({"image": IMAGE, "mask": OTHER_IMAGE}), '#{"mask": "#"}', IMAGE, OTHER_IMAGE)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>What?", "image": None}, "1 <image> tags, but 0 images"),
        (make_user_row({"type": "image", "image": DATA_URL, "max_pixels": 256}), "part has 'max_pixels'"),
    ],
)
def test_row_with_unused_image_marker_or_option_is_rejected(row, message):
    with pytest.raises(InputError, match=message):
        read_prompt(row)


def test_references_in_a_file_resolve_in_the_images_directory_beside_it():
    data = encode_image(make_image(12))
    Path("copy/images").mkdir(parents=True)
    Path(f"copy/images/{compute_image_hash(data)}.png").write_bytes(data)
    row = {"prompt": "What?", "image": references.make_reference(compute_image_hash(data))}
    Path("copy/rows.jsonl").write_text(json.dumps(row))
    assert_content(read_prompt("copy/rows.jsonl")[0]["content"], "#What?", make_image(12))


def test_pickle_carries_each_image_once(monkeypatch):
    reference = store_image(PNG)
    serialized = pickle.dumps([reference, store_image(DATA_URL), format_tool_result(OTHER_IMAGE)])
    assert serialized.count(PNG) == 1
    monkeypatch.setattr(references, "IMAGE_STORE", ImageStore())
    assert_content("".join(pickle.loads(serialized)), "###", IMAGE, IMAGE, OTHER_IMAGE)


def test_store_drops_only_old_transient_images():
    store = ImageStore(max_segment_bytes=1)
    files = [bytes([index]) for index in range(4)]
    for index, data in enumerate(files):
        store.add_image(compute_image_hash(data), data, is_permanent=index == 0)
    assert [store.read_image(compute_image_hash(files[index])) for index in (0, 2, 3)] == [files[0], *files[2:]]
    with pytest.raises(InputError, match="is missing or damaged"):
        store.read_image(compute_image_hash(files[1]))


def test_path_matches_a_file_name_with_decomposed_accents():
    Path("data/cafe\N{COMBINING ACUTE ACCENT}.png").write_bytes(PNG)
    row = {"prompt": "Which?", "image": "data/caf\N{LATIN SMALL LETTER E WITH ACUTE}.png"}
    assert_content(read_prompt(row)[0]["content"], "#Which?", IMAGE)
