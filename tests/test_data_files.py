"""Every format of a file, saved in any usual way, gives the clean file's tokens."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.chats import CHAT, TEMPLATES, Check
from support.programs import hone, refusal, write_rows

PAIRS = [
    ["Café, s'il vous plaît; vite", 'Say "oui"\nand\ttab'],
    ["null", "NA"],
    ["007", "3,14"],
    [" 1e3 ", "TRUE"],
]
HEADER = ["prompt", "completion"]
ROWS = [dict(zip(HEADER, pair, strict=True)) for pair in PAIRS]


def table(rows, delimiter=",", **style):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **style).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows, **style):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), sink, **style)
    return sink.getvalue()


TEXTS = {
    "rows.jsonl": lines(ROWS),
    "lines.json": lines(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1, ensure_ascii=False) for row in ROWS),
    "rows.csv": table([HEADER, *PAIRS]),
    "ROWS.TSV": table([HEADER, *PAIRS], "\t"),
}


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(save, chat_model):
    return lambda name, content, **keys: (
        Check(model=chat_model, train_file=save(name, content), **keys).examples
    )


@pytest.fixture(scope="module")
def clean(tmp_path_factory, chat_model):
    chats = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}
        for asked, answer in PAIRS
    ]
    file = write_rows(tmp_path_factory.mktemp("clean") / "rows.jsonl", chats)
    return Check(model=chat_model, train_file=file).examples


@pytest.mark.parametrize("name", TEXTS)
def test_each_text_format_in_each_form(read, clean, name):
    text = TEXTS[name]
    windows = f"\n \n{text}\n\n".replace("\n", "\r\n")
    for content in (text, text.rstrip("\n"), windows.encode("utf-8-sig"), windows.encode("utf-16")):
        assert read(name, content) == clean
    assert read(name, f"\ufeff{text}".encode("utf-16-be"), encoding="cp1252") == clean
    assert read(name, text.encode("cp1252"), encoding="Latin-1") == clean
    assert read(f"{name}.gz", gzip.compress(windows.encode("utf-16"))) == clean


@pytest.mark.parametrize(
    "text",
    [
        table([HEADER, *PAIRS], ";"),
        table([HEADER, *PAIRS], "\t"),
        table([HEADER, *PAIRS], quoting=csv.QUOTE_ALL),
        table([[" Prompt ", "COMPLETION"], *PAIRS]),
        "sep=;\n" + table([HEADER, *PAIRS], ";"),
        "Questions, answers, and more\n\n" + table([HEADER, *PAIRS], ";"),
        table([["Text", ""], ["", ""], HEADER, *PAIRS]),
        table([["", a, "", b, ""] for a, b in [HEADER, ["", ""], *PAIRS, ["", " "]]]),
        table([[number, b, a] for number, (a, b) in enumerate([HEADER, *PAIRS])]),
        table([HEADER, *PAIRS[:2], ["\ufeffPrompt", "Completion"], *PAIRS[2:]]),
        "Support data, text, v2\nExported today\n" + table([HEADER, *PAIRS]),
    ],
    ids=[
        "semicolons",
        "tabs",
        "quotes",
        "case",
        "hint",
        "title",
        "title-like-a-column",
        "gaps",
        "order",
        "joined",
        "two-titles",
    ],
)
def test_tables_as_spreadsheets_save_them(read, clean, text):
    assert read("rows.csv", text) == clean


def test_quotes_within_a_cell_stay(read):
    wanted = read("rows.jsonl", lines([{"prompt": '"No," she said', "completion": 'a 5" nail'}]))
    assert read("rows.tsv", 'prompt\tcompletion\n"No," she said\ta 5" nail\n') == wanted


def test_plain_text_is_a_row_a_line(read):
    texts = ["One, two; three", "  {indented}", "null"]
    wanted = read("rows.jsonl", lines({"text": text} for text in texts))
    assert read("rows.txt", "\r\n\r\n".join(texts).encode("utf-16")) == wanted
    assert read("rows.csv", "\n".join(["text", *texts])) == wanted


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet(read, clean, compression):
    content = parquet(ROWS, compression=compression, row_group_size=3)
    assert read("rows.parquet", content) == read("rows.parquet.gz", gzip.compress(content)) == clean


def test_text_that_parquet_holds_as_bytes(read, clean):
    rows = [{key: text.encode() for key, text in row.items()} for row in ROWS]
    assert read("rows.parquet", parquet(rows)) == clean


def test_files_that_may_not_be_meant_are_named(tmp_path, save, chat_model):
    save("data/train.txt", lines(ROWS))
    save("data/test.jsonl", lines(ROWS))
    keys = dict(model=chat_model, train_file=tmp_path / "data")
    log = Check(**keys).log
    assert "test.jsonl is trained on too" in log and "lines of a text file are JSON" in log
    save("data/more.jsonl.zst", "")
    assert "more.jsonl.zst: Hone does not read .zst files" in refusal("check", **keys)


def test_the_nulls_that_parquet_adds_change_nothing(read):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [CHAT[0], {"role": "assistant", "tool_calls": [call]}]}

    rows = [calling(city="Oslo"), calling(count=3), {"messages": CHAT}, {"text": "plain words"}]
    keys = dict(chat_template=TEMPLATES / "qwen2_5.jinja")
    assert read("rows.parquet", parquet(rows), **keys) == read("rows.jsonl", lines(rows), **keys)


def test_several_files_and_a_folder(tmp_path, save, chat_model, clean):
    files = [
        save("data/a.csv", table([HEADER, PAIRS[0]])),
        save("data/b.parquet", parquet(ROWS[1:3])),
        save("data/more/a.jsonl", lines(ROWS[3:])),
    ]
    for name in ("README.md", "README.txt", ".hidden.jsonl", "dataset_info.json", "~$a.csv"):
        save(f"data/{name}", "no rows")
    job = save("job.yaml", json.dumps({"train_file": list(map(str, files))}))
    for words in ([job], ["--train_file", *files], ["--train_file", tmp_path / "data"]):
        found = Check(*words, model=chat_model)
        assert found.examples == clean
    assert [file["name"] for file in found.train["files"]] == ["a.csv", "b.parquet", "more/a.jsonl"]
    backwards = Check(model=chat_model, train_file=f"{files[2]},{files[0]}")
    assert backwards.examples == [clean[3], clean[0]]
    assert "is named twice" in refusal(
        "check", "--train_file", files[0], tmp_path / "data", model=chat_model
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.jsonl",
            lines(ROWS[::-1]).encode("cp1252"),
            "a.jsonl, line 4: its bytes are not utf-8 text; set encoding",
        ),
        (
            "a.json",
            TEXTS["array.json"].encode("cp1252"),
            "a.json, line 3: its bytes are not utf-8 text; set encoding",
        ),
        (
            "a.csv",
            'text\nok\n"one\ncafé"\n'.encode("cp1252"),
            "a.csv, line 4: its bytes are not utf-8 text; set encoding",
        ),
        (
            "a.txt",
            "ok\n\ncafé\n".encode("cp1252"),
            "a.txt, line 3: its bytes are not utf-8 text; set encoding",
        ),
        (
            "a.csv",
            TEXTS["rows.csv"].encode("utf-16-le"),
            "a.csv, line 1: its bytes are not utf-8 text; set encoding",
        ),
        ("a.csv", "Title\nask;reply\na;b\n", "a.csv, line 2: it has the fields [ask, reply]"),
        ("a.csv", "prompt,completion\na,b, and c\n", "a.csv, line 2: it has 3 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "a.csv, line 2: a cell opens with a quote"),
        ("a.csv", "prompt,completion,,\na,b, and c,\n", "a.csv, line 2: it has 4 cells"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td\ne\t27"\n', "a.tsv, line 2: a cell opens"),
        ("a.parquet", parquet([{"text": b"\xff"}]), "a.parquet, row 1: text must be a string"),
        ("a.json", TEXTS["array.json"][:-20], "a.json: not valid JSON"),
        (
            "a.json",
            json.dumps([ROWS[0], {"prompt": "x"}]),
            "a.json, row 2: it has the fields [prompt]",
        ),
        (
            "a.parquet",
            parquet([ROWS[0], {"prompt": "x"}]),
            "a.parquet, row 2: it has the fields [prompt]",
        ),
        ("a.parquet", parquet(ROWS)[:-9], "a.parquet: "),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-9], "a.jsonl.gz: "),
        ("a.xlsx", "PK", "Hone does not read .xlsx files"),
        ("a.csv", "prompt,completion\n", "a.csv: there are no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_bad_file_is_named_with_its_place(save, chat_model, name, content, words):
    assert words in refusal("check", model=chat_model, train_file=save(name, content))


def test_a_file_that_breaks_off_is_not_skipped(save, chat_model):
    file = save("a.jsonl.gz", gzip.compress(lines(ROWS * 999).encode())[:-9])
    assert "a.jsonl.gz: " in refusal(
        "check", model=chat_model, train_file=file, skip_invalid_rows=True
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["yaml", "json"])
def test_job_files_as_people_save_them(save, chat_model, form, encoding):
    rows = save("données 🙂.jsonl", lines(ROWS))
    keys = {"Model": str(chat_model), "Train File": str(rows), "max-steps": 7}
    text = "".join(f"\n{key} : {value} \n" for key, value in keys.items())
    text = json.dumps(keys, indent=2) if form == "json" else text
    job = save(f"job.{form}", text.replace("\n", "\r\n").encode(encoding))
    assert json.loads(hone("check", job, "--json").stdout)["total_steps"] == 7
