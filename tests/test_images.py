"""Images in rows: their forms, their pixels, their faults and their way to a worker."""

import base64
import io
import random
import subprocess
import zipfile
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image
from transformers import AutoProcessor
from transformers.image_utils import load_image

import hone as package
from support import oracle
from support.chats import TEMPLATES, Check, learnt
from support.llava import END_TOKEN, IMAGE_TOKEN, QUESTION, TILE, draw, make_llava, naming_rows
from support.programs import BIN, hone, refusal, train, write_rows

BUILDS = {"clip": {}, "siglip": dict(tower="siglip"), "tiles": dict(kind="llava_next")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: make_llava(tmp_path_factory.mktemp(name), **build) for name, build in BUILDS.items()
    }


@pytest.fixture
def picture(tmp_path):
    return Path(draw(tmp_path / "red.png", "red", random.Random(0)))


def noise(mode, size=(61, 37)):
    return Image.frombytes(mode, size, random.Random(0).randbytes(4 * size[0] * size[1]))


def assert_same_pixels(model, path):
    ours = subprocess.run(
        [BIN.parent / "tests" / "tiles", model, path], capture_output=True, check=True
    ).stdout
    processor = oracle.image_processor(model)
    theirs = processor(load_image(str(path)), do_rescale=False, do_normalize=False)["pixel_values"][
        0
    ]
    tiles = numpy.frombuffer(ours, numpy.uint8).reshape(-1, TILE, TILE, 3).transpose(0, 3, 1, 2)
    numpy.testing.assert_array_equal(tiles, numpy.reshape(theirs, tiles.shape), path.name)


def chat(*parts, answer="red"):
    return {
        "messages": [
            {"role": "user", "content": list(parts)},
            {"role": "assistant", "content": [text(answer)]},
        ]
    }


def text(words):
    return {"type": "text", "text": words}


def asking(words, **fields):
    return {
        "conversations": [{"from": "human", "value": words}, {"from": "gpt", "value": "red"}],
        **fields,
    }


@pytest.mark.parametrize("build", BUILDS)
def test_any_size_gives_the_processors_pixels_and_tokens(tmp_path, models, examples_of, build):
    rng = random.Random(0)
    sizes = [
        (24, 24),
        (5, 4),
        (500, 7),
        (9, 300),
        (640, 481),
        *((rng.randrange(8, 130), rng.randrange(8, 130)) for _ in range(40)),
    ]
    paths = [tmp_path / "{}x{}.png".format(*size) for size in sizes]
    for size, path in zip(sizes, paths, strict=True):
        noise("RGB", size).save(path)
        assert_same_pixels(models[build], path)
    processor = AutoProcessor.from_pretrained(models[build])
    ours = examples_of(models[build], [asking("<image>", image=path.name) for path in paths])
    theirs = [
        processor(text="<image>", images=load_image(str(path)))["input_ids"][0] for path in paths
    ]
    assert [example["input_ids"].count(IMAGE_TOKEN) for example in ours] == list(map(len, theirs))


@pytest.mark.parametrize(
    ("ending", "mode", "options"),
    [
        *(("jpg", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("jpg", "RGB", dict(progressive=True, subsampling=0)),
        *(("png", mode, {}) for mode in ("RGBA", "L", "LA", "1", "I;16")),
        ("png", "P", dict(transparency=3)),
        ("webp", "RGB", {}),
        ("webp", "RGBA", dict(lossless=True)),
        ("webp", "RGB", dict(save_all=True, append_images=[Image.new("RGB", (61, 37))])),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_each_format_and_orientation_loads_as_in_transformers(
    tmp_path, models, ending, mode, options
):
    image = noise("RGB").quantize() if mode == "P" else noise(mode)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        image.save(path := tmp_path / f"{orientation}.{ending}", exif=exif, **options)
        assert_same_pixels(models["siglip"], path)


@pytest.mark.parametrize("build", ["clip", "siglip"])
def test_padding_is_kept_in_the_results_processor(tmp_path, models, build):
    rows = write_rows(tmp_path / "rows.jsonl", naming_rows(tmp_path, 2))
    train(
        tmp_path / "out",
        model=models[build],
        train_file=rows,
        max_steps=1,
        image_aspect_ratio="pad",
    )
    assert oracle.image_processor(tmp_path / "out").do_pad
    for size in [(61, 20), (21, 60)]:
        noise("RGB", size).save(tmp_path / "oblong.png")
        assert_same_pixels(tmp_path / "out", tmp_path / "oblong.png")
    assert "always anyres" in refusal(
        "check", model=models["tiles"], train_file=rows, image_aspect_ratio="pad"
    )


@pytest.mark.parametrize("build", BUILDS)
def test_every_form_of_a_row_gives_the_processors_tokens_and_an_end(
    tmp_path, models, picture, build
):
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    by_path = chat({"type": "image", "path": str(picture)}, text(QUESTION))
    rows = [
        by_path,
        asking(f"<image>\n{QUESTION}", image=picture.name),
        asking(f"{QUESTION}\n<image>", image=url),
        asking(QUESTION, images=[picture.name]),
        chat({"type": "image"}, text(QUESTION)) | {"images": [f"file://{picture}"]},
        chat({"type": "image_url", "image_url": {"url": url}}, text(QUESTION)),
    ]
    table = pyarrow.Table.from_pylist(
        [asking(f"<image>\n{QUESTION}", image={"bytes": picture.read_bytes(), "path": "gone.png"})]
    )
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    found = Check(
        model=models[build],
        train_file=f"{write_rows(tmp_path / 'rows.jsonl', rows)},{tmp_path / 'rows.parquet'}",
    )

    processor = AutoProcessor.from_pretrained(models[build])
    [wanted] = processor.apply_chat_template(by_path["messages"], tokenize=True)
    assert found.examples == 7 * found.examples[:1]
    ids = found.examples[0]["input_ids"]
    assert processor.decode(ids).removesuffix("</s>").rstrip() == processor.decode(wanted).rstrip()
    assert ["".join(run.split()) for run in learnt(processor, found.examples[0])] == ["red</s>"]
    assert (found.train["images"], found.train["image_tokens"]) == (7, 7 * ids.count(IMAGE_TOKEN))


def test_a_long_conversation_shows_its_image_once_and_learns_every_end(
    models, examples_of, picture
):
    row = asking(f"<image>\n{QUESTION}", image=picture.name)
    row["conversations"] += 2 * asking(QUESTION)["conversations"]
    [example] = examples_of(models["clip"], [row])
    tokenizer = AutoProcessor.from_pretrained(models["clip"]).tokenizer
    assert [run.strip() for run in learnt(tokenizer, example)] == 3 * ["red</s>"]
    # The model reads earlier answers as the template serves them, without an end.
    assert [example["input_ids"].count(token) for token in (IMAGE_TOKEN, END_TOKEN)] == [9, 1]


def test_llava_nexts_own_template_gives_the_processors_tokens(models, examples_of, picture):
    row = chat({"type": "image", "path": str(picture)}, text(QUESTION))
    row["messages"] += chat(text(QUESTION), answer="blue")["messages"]
    template = TEMPLATES / "llava_next.jinja"
    [example] = examples_of(models["tiles"], [row], chat_template=template)
    processor = AutoProcessor.from_pretrained(models["tiles"])
    assert [example["input_ids"]] == processor.apply_chat_template(
        row["messages"], chat_template=template.read_text(), tokenize=True
    )
    assert learnt(processor, example) == [" red</s>", " blue</s>"]


def test_bad_images_are_listed_by_row(tmp_path, models, picture):
    noise("RGB").save(whole := tmp_path / "whole.jpg")
    noise("RGB").save(tmp_path / "whole.webp")
    for path in (whole, picture, tmp_path / "whole.webp"):
        (tmp_path / f"half{path.suffix}").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "notes.png").write_text("not an image")
    faults = [
        (asking("<image>", image="half.jpg"), "half.jpg: the JPEG cannot be read"),
        (asking("<image>", image="half.png"), "half.png: the PNG cannot be read"),
        (asking("<image>", image="half.webp"), "half.webp: the WebP is cut short"),
        (asking("<image>", image="huge.png"), "9000 × 9000 pixels are more than the limit"),
        (asking("<image>", image="absent.png"), "absent.png: there is no such JPEG, PNG or WebP"),
        (asking("<image>", image="notes.png"), "notes.png: there is no such JPEG, PNG or WebP"),
        (asking("<image>", image="data:image/png;base64,!"), "not Base64"),
        (
            asking("<image>", image="https://images.invalid/a.png"),
            "web address, which Hone does not fetch",
        ),
        (asking("<image> or <image>", image=picture.name), "2 <image> placeholders and 1 image"),
        (
            {"input_ids": [*5 * [IMAGE_TOKEN], 7, *4 * [IMAGE_TOKEN], 8], "image": picture.name},
            "the 9 tokens of its image 1 do not follow each other",
        ),
        (asking("<image>"), "1 <image> placeholder and 0 images"),
        (asking("<image>", images=2 * [picture.name]), "1 <image> placeholder and 2 images"),
    ]
    rows = [row for row, _ in faults] + [asking("<image>", image=picture.name)]
    keys = dict(model=models["clip"], train_file=write_rows(tmp_path / "rows.jsonl", rows))
    result = hone("check", check=False, **keys)
    assert result.returncode == 1
    lines = (result.stdout + result.stderr).splitlines()
    for number, (_, fault) in enumerate(faults, 1):
        assert any(f"line {number}:" in line and fault in line for line in lines), fault
    assert len(Check(**keys, skip_invalid_rows=True).examples) == 1
    assert "half.jpg" in refusal("run", **keys, output_dir=tmp_path / "out")


def test_a_cut_within_an_image_is_a_row_error(tmp_path, models, picture):
    rows = write_rows(tmp_path / "rows.jsonl", [asking("<image>", image=picture.name)])
    result = hone("check", model=models["clip"], train_file=rows, max_length=8, check=False)
    assert (
        "line 1: max_length 8 falls within the 9 tokens of its image"
        in result.stdout + result.stderr
    )


def test_a_text_model_does_not_drop_images_in_silence(tmp_path, chat_model, picture):
    rows = write_rows(
        tmp_path / "rows.jsonl", [chat({"type": "image", "path": picture.name}, text(QUESTION))]
    )
    result = hone("check", model=chat_model, train_file=rows, check=False)
    assert result.returncode == 1 and "image" in result.stdout + result.stderr


def test_paths_start_from_each_files_folder_or_from_image_folder(tmp_path, models):
    files = []
    for name, size in [("wide", (48, 24)), ("square", (48, 48))]:
        (tmp_path / name).mkdir()
        noise("RGB", size).save(tmp_path / name / "1.png")
        files.append(
            write_rows(tmp_path / name / "rows.jsonl", [asking("<image>", image="1.png", id=name)])
        )

    def tokens(**keys):
        found = Check(model=models["tiles"], train_file=",".join(map(str, files)), **keys)
        return [example["input_ids"].count(IMAGE_TOKEN) for example in found.examples]

    assert tokens() == [9 + 3 * 7, 9 + 6 * 7]
    assert tokens(image_folder=tmp_path / "wide") == [9 + 3 * 7, 9 + 3 * 7]


def test_an_image_is_never_taken_from_another_files_folder(tmp_path, service, models, picture):
    row = asking("<image>", image=picture.name)
    (tmp_path / "other").mkdir()
    keys = dict(
        model=models["clip"],
        train_file=write_rows(tmp_path / "rows.jsonl", [row]),
        validation_file=write_rows(tmp_path / "other" / "rows.jsonl", [row, row]),
    )
    assert "red.png: there is no such" in refusal("run", **keys, output_dir=tmp_path / "out")
    with package.Client(service.address, credentials=service.credentials("admin")) as client:
        with pytest.raises(package.Error, match=r"red\.png: there is no such"):
            client.submit(**keys).wait()
        write_rows(keys["validation_file"], [row])
        with pytest.raises(package.Error, match="two files have the very same rows"):
            client.submit(**keys)
    assert "two files have the very same rows" in refusal("check", **keys)


def test_more_images_than_a_plain_zip_can_list(tmp_path, models, picture):
    count = 66_000
    for index in range(count):
        (tmp_path / f"{index}.png").symlink_to(picture)
    rows = [{"input_ids": [IMAGE_TOKEN, 7], "image": f"{index}.png"} for index in range(count)]
    found = Check(model=models["clip"], train_file=write_rows(tmp_path / "rows.jsonl", rows))
    assert found.train["images"] == count


def test_many_images_travel_as_one_file_and_each_once(tmp_path, service, models):
    rows = naming_rows(tmp_path, 300)
    draw(tmp_path / "unused.png", "red", random.Random(1))
    file = write_rows(
        tmp_path / "rows.jsonl", 3 * [row | {"image": Path(row["image"]).name} for row in rows]
    )
    keys = dict(model=models["clip"], train_file=file, max_steps=2)
    before = set(service.data_dir.glob("blobs/[0-9a-f]*"))
    with package.Client(service.address, credentials=service.credentials("admin")) as client:
        names = [service.submit(**keys), client.submit(**keys).id]
    jobs = [service.ask("wait", name) for name in names]
    blobs = set(service.data_dir.glob("blobs/[0-9a-f]*")) - before
    archives = [blob for blob in blobs if zipfile.is_zipfile(blob)]
    assert len(blobs) < 50
    assert {len(zipfile.ZipFile(each).namelist()) for each in archives} == {300}
    weights = [
        [file for file in job["result"] if file["path"] == "model.safetensors"] for job in jobs
    ]
    assert weights[0] == weights[1] != []


def test_pythons_rows_may_hold_paths_bytes_and_pillows_images(service, models, picture):
    images = [
        picture,
        Image.open(picture),
        Image.open(io.BytesIO(picture.read_bytes())).copy(),
        {"bytes": picture.read_bytes()},
    ]
    losses = set()
    with package.Client(service.address, credentials=service.credentials("admin")) as client:
        for field in [*({"image": image} for image in images), {"Image": picture}]:
            job = client.submit(
                model=models["clip"],
                train_file=[asking("<image>", **field)],
                max_steps=1,
                logging_steps=1,
            ).wait()
            losses.add(service.events(job.id, "metrics")[0]["loss"])
    assert len(losses) == 1
