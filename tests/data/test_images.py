import base64
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

from tests.tiny_vision import encoded, noise, stock_processor
from verl_like.config.schema.model import ModelConfig
from verl_like.data.images import decode
from verl_like.errors import ConfigError, DataError
from verl_like.models.files import read_model_files
from verl_like.rollout.images import ImageDecoder, server_inputs

PNG = encoded(noise(32, 16))
WHITE, RED = [255, 255, 255], [255, 0, 0]


@pytest.fixture(scope="module")
def files(tiny_model):
    return read_model_files(ModelConfig(path=tiny_model("qwen2_5_vl")))


@pytest.fixture
def load_images(load, files):
    return lambda *names, **settings: load(*names, tokenizer=files.tokenizer, processor=files.images, **settings)


def row(*images, prompt="<image>?"):
    return {"prompt": prompt, "images": list(images), "answer": "1"}


def test_every_way_to_hold_an_image_gives_the_same_prompt(load_images, write):
    write("set/pictures/a.png", PNG)
    in_parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    table = datasets.Dataset.from_list([{"prompt": "<image>?", "image": {"bytes": PNG}, "answer": "1"}])
    table.cast_column("image", datasets.Image()).to_parquet("hub/train.parquet")
    write("folder/a.png", PNG)
    write("folder/train.jsonl", [row("a.png")])
    os.mkdir("zipped")  # noqa: PTH102
    with zipfile.ZipFile("zipped/train.zip", "w") as archive:
        archive.writestr("a.png", PNG)
        archive.writestr("metadata.jsonl", '{"file_name": "a.png", "prompt": "<image>?", "answer": "1"}')
    names = [
        "./folder",
        "./zipped",
        write("padded.parquet", [row({"bytes": PNG, "path": None}, {"bytes": None, "path": None})]),
        write("bytes.parquet", [row(PNG)]),
        write("parts.parquet", [row({"bytes": PNG, "path": "gone.png"}, prompt=in_parts)]),
        write("set/paths.jsonl", [row("pictures/a.png")]),
        write("set/paths.csv", 'prompt,images,answer\n<image>?,"[""pictures/a.png""]",1\n'),
        write("url.json", [row({"image": "data:image/png;base64," + base64.b64encode(PNG).decode()})]),
        "./hub",
    ]
    prompts = list(load_images(*names))
    assert len(prompts) == len(names)
    assert {(prompt.token_ids, prompt.images, bytes(prompt.images[0].file)) for prompt in prompts} == {
        (prompts[0].token_ids, prompts[0].images, PNG)
    }
    assert not any(prompt.extra_info for prompt in prompts)


def test_image_parts_may_be_numbered_in_order(load_images, write):
    def numbered(*indices):
        parts = [{"type": "image", "index": index, "text": None} for index in indices]
        return write("a.parquet", [row(PNG, PNG, prompt=[{"role": "user", "content": parts}])])

    assert len(load_images(numbered(0, 1))[0].images) == 2
    with pytest.raises(DataError, match="row 1: image part 0 has the index 1"):
        load_images(numbered(1, 0))


def test_further_image_columns_reach_the_reward_and_take_no_memory(load_images, write):
    others = {"image": "images/1.jpg", "mask": encoded(noise(256, 256))}
    name = write("a.parquet", [{"prompt": "<image>?", "decoded_image": PNG, **others}] * 50)
    before = pa.total_allocated_bytes()
    prompts = load_images(name, image_key="decoded_image")
    assert pa.total_allocated_bytes() - before < len(others["mask"])
    assert prompts[49].extra_info == others and bytes(prompts[49].images[0].file) == PNG


def test_a_prompt_carries_its_file_to_another_process_and_notices_a_change(load_images, write):
    write("a.png", PNG)
    prompts = load_images(write("a.jsonl", [row("a.png")]))
    sent = pickle.dumps(prompts[0])
    write("a.png", encoded(noise(32, 16, seed=1)))
    assert pickle.loads(sent).images[0].file == PNG
    with pytest.raises(DataError, match="changed during the run"):
        bytes(prompts[0].images[0].file)
    assert load_images("a.jsonl").fingerprint != prompts.fingerprint


def test_rows_with_images_are_not_cached(load_images, write, monkeypatch):
    monkeypatch.setattr("verl_like.data.cache.MIN_ROWS", 1)
    write("a.png", PNG)
    load_images(write("a.jsonl", [row("a.png")]))
    write("a.png", PNG[:50])
    with pytest.raises(DataError, match="damaged"):
        load_images("a.jsonl")


def test_rotation_alpha_palette_and_grey():
    def pixels(image, kind="PNG", **options):
        return np.array(decode(encoded(image, kind, **options))).tolist()

    two = PIL.Image.fromarray(np.array([[WHITE, RED]], np.uint8))
    (exif := PIL.Image.Exif())[0x0112] = 6  # a quarter turn clockwise
    assert pixels(two, exif=exif) == pixels(two, "TIFF", exif=exif) == [[WHITE], [RED]]
    assert np.shape(pixels(two, "JPEG", exif=exif)) == np.shape(pixels(two, "AVIF", exif=exif)) == (2, 1, 3)
    # The same turn, beside a resolution that is text.
    odd = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    assert pixels(two, exif=odd) == [[WHITE], [RED]]
    assert pixels(two, exif=b"Exif\0\0not a header") == [[WHITE, RED]]
    assert pixels(PIL.Image.fromarray(np.array([[[0, 0, 0, 0], [*RED, 255]]], np.uint8))) == [[WHITE, RED]]
    palette = PIL.Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([0, 0, 0, *RED])
    assert pixels(palette) == [[[0, 0, 0], RED]]
    assert pixels(palette, transparency=0) == pixels(palette, "GIF", transparency=0) == [[WHITE, RED]]
    for grey in (np.array([[0, 100]], np.uint8), np.array([[0, 100 * 257]], np.uint16)):
        assert pixels(PIL.Image.fromarray(grey)) == [[[0] * 3, [100] * 3]]


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_pixel_limits_keep_the_aspect(load, write, tiny_model, family):
    files = read_model_files(ModelConfig(path=tiny_model(family)))
    name = write("a.parquet", [row(encoded(noise(width, width // 2))) for width in (16, 96, 640)])
    prompts = load(name, tokenizer=files.tokenizer, processor=files.images, min_pixels=2048, max_pixels=8192)
    assert [prompt.images[0].size for prompt in prompts] == [(64, 32), (96, 48), (128, 64)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_any_shape_gets_the_tokens_of_the_stock_processor(load, write, tiny_model, family):
    files, stock = read_model_files(ModelConfig(path=tiny_model(family))), stock_processor(tiny_model(family))
    pictures = [noise(*size) for size in np.random.default_rng(0).integers(1, 70, (60, 2))]
    name = write("a.parquet", [row(encoded(picture)) for picture in pictures])
    for prompt, picture in zip(load(name, tokenizer=files.tokenizer, processor=files.images), pictures, strict=True):
        assert list(prompt.token_ids) == stock(text=prompt.text, images=picture).input_ids[0]


def test_servers_get_one_placeholder_and_the_scaled_image(load_images, write, files):
    prompt = load_images(write("a.parquet", [row(PNG, PNG, prompt="<image> and <image>")]), max_pixels=128)[0]
    images = tuple(map(ImageDecoder(files.images, for_servers=True).decode, prompt.images))
    token_ids, urls = server_inputs((*prompt.token_ids, 7), images, files.images)
    assert token_ids == [*files.tokenizer.encode(prompt.text), 7]
    sent = decode(base64.b64decode(urls[1].partition(",")[2]))
    options = {"do_rescale": False, "do_normalize": False, "return_tensors": "np", **files.images.server_options}
    assert sent.size == (16, 8)
    assert np.array_equal(files.images.stock(sent, **options).pixel_values, images[1].tower_input)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(PNG[:200]), "image 1 cannot be used: it is damaged"),
        (row(PNG, b"text", prompt="<image><image>"), "image 2 cannot be used: it is not a file of a known type"),
        (row(encoded(PIL.Image.new("1", (9000, 9000)))[:100]), "over the limit of 67,108,864 pixels"),
        (row(encoded(noise(300, 1))), "aspect ratio"),
        (row(encoded(PIL.Image.new("F", (8, 8), 0.8), "TIFF")), "no set value for white"),
        (row(encoded(PIL.Image.new("I", (8, 8), 200), "TIFF")), "no set value for white"),
        (row(PNG, PNG), r"1 <image> mark\(s\), and the row has 2 image"),
        (row(), r"1 <image> mark\(s\), and the row has 0 image"),
        (row(PNG, prompt="?"), r"0 <image> mark\(s\), and the row has 1 image"),
        (row(prompt="<|video_pad|>"), "Remove the model's own image and video tokens"),
        (row(encoded(noise(32, 32))), "22 tokens, 16 of them for its images.*data.max_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(load_images, write, bad, message):
    with pytest.raises(DataError, match=rf"a\.parquet row 2: .*{message}"):
        load_images(write("a.parquet", [row(PNG), bad]), max_prompt_length=20, truncation="left")


def test_other_refusals(load, load_images, write, files):
    with pytest.raises(DataError, match="line 1: images are not downloaded"):
        load_images(write("a.jsonl", [row("https://example.invalid/a.png")]))
    with pytest.raises(DataError, match=r"line 1: an image must be bytes.*'url'"):
        load_images(write("a.jsonl", [row({"url": "a.png"})]))
    with pytest.raises(DataError, match="row 1: the row has images"):
        load(write("a.parquet", [row(PNG)]))
    with pytest.raises(ConfigError, match=r"image_processor_kwargs\.do_image_splitting is not an option"):
        read_model_files(ModelConfig(path=files.path, image_processor_kwargs={"do_image_splitting": False}))


def test_images_count_toward_the_filter(load_images, write):
    name = write("a.parquet", [row(PNG), row(encoded(noise(32, 32)))])
    prompts = load_images(name, max_prompt_length=20, filter_overlong_prompts=True)
    assert (len(prompts), prompts.num_dropped, prompts.longest) == (1, 1, len(prompts[0].token_ids))


def test_a_template_that_drops_plain_text_gets_parts(load, write, files):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    files = read_model_files(ModelConfig(path=files.path, custom_chat_template=template))
    name = write("a.jsonl", [row(prompt="Kept")])
    assert load(name, tokenizer=files.tokenizer, processor=files.images)[0].text == "Kept"


MEASURE = """
import sys
from verl_like.config.schema.data import DataConfig
from verl_like.config.schema.model import ModelConfig
from verl_like.data.prompts import load_prompts
from verl_like.models.files import read_model_files

files = read_model_files(ModelConfig(path=sys.argv[1]))
for name in sys.argv[2:]:
    prompts = load_prompts(
        [name], DataConfig(), files.tokenizer, max_samples=None, seed=0, key="", image_processor=files.images
    )
    held = list(prompts)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
def test_start_up_memory_does_not_grow_with_the_images(files, tmp_path):
    names, features = [], datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    for count in (300, 3000):  # 60 and 600 MB
        rows = [{"prompt": "<image>", "images": [{"bytes": encoded(noise(256, 256, i), "BMP")}]} for i in range(count)]
        names.append(tmp_path / f"{count}.parquet")
        datasets.Dataset.from_list(rows, features).to_parquet(names[-1], batch_size=100)
    command = [sys.executable, "-c", MEASURE, files.path, *names]
    few, many = map(int, subprocess.check_output(command, env=os.environ | {"PYTHONPATH": "."}).split())
    assert many - few < 40_000  # KiB
