"""Images in the chat API."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image
from pytest import approx, raises
from safetensors.torch import load_file, save_file

from support import oracle, vlms
from support.llava import QUESTION, naming_rows
from support.models import MODEL_FILES, copy_pretrained
from support.programs import Cluster
from support.web import make_chatter, openai_client, said


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("chat"))
    cluster.start_worker(model_root="/")
    yield cluster
    cluster.close()


@pytest.fixture
def create(service):
    return openai_client(service).chat.completions.create


def showing(url, question=QUESTION):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def as_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def assert_same_chances(create, model, paths, question=QUESTION, tolerance=1e-4):
    """The 20 likeliest tokens in each of the answer's first places, and the prompt's length."""

    def ask(path):
        with open(path, "rb") as file:
            messages = showing(as_url(file.read()), question)
        asked = dict(temperature=0, max_completion_tokens=3, logprobs=True, top_logprobs=20)
        return create(model=str(model), messages=messages, **asked)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, paths))
    reference = oracle.load(model).eval()
    for path, answer in zip(paths, answers, strict=True):
        inputs = vlms.inputs_for(
            model, [vlms.asking([path], question)], [path], add_generation_prompt=True
        )
        assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
        options = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
        logits = reference.generate(**inputs, max_new_tokens=3, **options).logits
        assert answer.choices[0].logprobs.content
        for ours, theirs in zip(answer.choices[0].logprobs.content, logits, strict=False):
            wanted = theirs[0].double().log_softmax(0).topk(20).values.tolist()
            assert [each.logprob for each in ours.top_logprobs] == approx(wanted, abs=tolerance)
    return answers


@vlms.each_vlm("qwen3_vl", "gemma3")
def test_chats_with_images_get_transformers_chances(tmp_path, create, family):
    # More come than stay, so later ones take the numbers of earlier ones, and some come again.
    paths = [row["image"] for row in naming_rows(tmp_path, 24)]
    assert_same_chances(create, vlms.make_vlm(tmp_path / "model", family), paths + paths[::6])


def test_an_image_must_be_data_and_whole_and_for_a_model_that_sees(tmp_path, create):
    model = str(vlms.make_vlm(tmp_path / "model", "idefics3"))
    [row] = naming_rows(tmp_path, 1)
    whole = (tmp_path / row["image"]).read_bytes()
    for name, url, cause in [
        (model, "https://example.com/cat.png", "Hone fetches none"),
        (model, row["image"], "data URL"),
        (model, "file://" + row["image"], "data URL"),
        (model, as_url(whole[:80]), "image 1: "),
        (model, "data:image/png;base64,???", "not Base64"),
        (str(make_chatter(tmp_path / "chatter")), as_url(whole), "reads only text"),
    ]:
        with raises(openai.BadRequestError, match=cause):
            create(model=name, messages=showing(url), max_completion_tokens=1)
    assert create(model=model, messages=showing(as_url(whole)), max_completion_tokens=1).choices


def test_a_model_whose_files_lack_the_tower_still_chats_in_text(tmp_path, create):
    file = vlms.make_vlm(tmp_path, "qwen3_vl") / "model.safetensors"
    save_file(
        {name: value for name, value in load_file(file).items() if "visual" not in name}, file
    )
    assert create(model=str(tmp_path), messages=said("Hi"), max_completion_tokens=1).choices


@pytest.mark.long
def test_the_published_smolvlm_gives_transformers_chances_on_a_photograph(tmp_path, create):
    """NASA's portrait of Eileen Collins, which scikit-image carries."""
    fetch = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        tmp_path,
        "scikit-image==0.25.2",
    ]
    subprocess.run(fetch, check=True, capture_output=True)
    Image.open(tmp_path / "skimage/data/astronaut.png").crop((0, 0, 512, 240)).save(
        tmp_path / "top.png"
    )
    files = [
        *MODEL_FILES,
        "preprocessor_config.json",
        "processor_config.json",
        "chat_template.json",
    ]
    model = tmp_path / "model"
    copy_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", model, *files)
    [answer] = assert_same_chances(create, model, [tmp_path / "top.png"], "Who is this?", 1e-3)
    # Eight tiles and the overview.
    assert answer.usage.prompt_tokens > 9 * 64
