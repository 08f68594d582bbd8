"""Tries a chat template on conversations of each kind, in Hone and in transformers' Jinja2."""

import json
import re
from datetime import UTC, datetime

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import _compile_jinja_template

from support.chats import write_config
from support.programs import hone, write_rows

MARKER = re.compile(r"<[|｜][^<>\s{}']+>|<[^<>\s{}']+\|>|</?\w+_(?:of_)?turn>|\[/?[A-Z_]+\]")
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
PROPERTIES = {
    "port": {"type": "string", "description": 'The port\'s name, as in "Hull".'},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Ahead."},
    "margin": {"type": "number", "description": "In metres.", "default": 1e-7},
    "unit": {"type": "string", "enum": ["m", "ft"], "description": "Of heights."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TIDE = {"name": "tide", "description": "The next tide, in Wâles too", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TIDE}]
ARGUMENTS = {"port": "St Mary's", "days": [1, 2], "margin": 1e-7, "more": {"a": None, "b": True}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(*ports, content="", **more):
    calls = [
        {
            "id": f"call0000{index}",
            "type": "function",
            "function": {"name": "tide", "arguments": ARGUMENTS | {"port": port}},
        }
        for index, port in enumerate(ports)
    ]
    return say("assistant", content, tool_calls=calls, **more)


def result(content, index=0):
    return say("tool", content, name="tide", tool_call_id=f"call0000{index}")


ASK, AGAIN = say("user", "When is high tide?"), say("user", "And tomorrow, ça va?")
FIRST, LAST = say("assistant", "At five past two."), say("assistant", "<b>Later</b> than that.")
THOUGHT = dict(reasoning_content="Ponder it.", thinking="Ponder it.")
CHATS = {
    "one turn": {"messages": [ASK, FIRST]},
    "system": {"messages": [say("system", "Be brief."), ASK, FIRST, AGAIN, LAST]},
    "reasoning": {"messages": [ASK, FIRST | THOUGHT, AGAIN, LAST | THOUGHT]},
    "tools unused": {"tools": TOOLS, "messages": [ASK, FIRST]},
    "call": {"tools": TOOLS, "messages": [ASK, call("Hull")]},
    "result": {
        "tools": TOOLS,
        "messages": [ASK, call("Hull"), result("t1405"), FIRST, AGAIN, LAST],
    },
    "two calls": {
        "tools": TOOLS,
        "messages": [
            ASK,
            call("Hull", "Ayr", **THOUGHT),
            result("t1405"),
            result("t1510", 1),
            LAST,
        ],
    },
}


def write_model(folder, source):
    """Its tokens are bytes, and the template's markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({*MARKER.findall(source), *NAMED.values()}))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": source, **NAMED}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    write_config(folder, "llama")


class Trial:
    def __init__(self, folder, file):
        self.name, self.source = file.stem, file.read_text()
        write_model(folder, self.source)
        rows = write_rows(folder / "rows.jsonl", CHATS.values())
        self.keys = dict(model=folder, train_file=rows, max_length=100_000, skip_invalid_rows=True)

    def jinja(self, chat, count=None, prompt=False):
        """None if transformers cannot render it. Like Hone, it falls back on text and on parts."""
        today = datetime.now(UTC).replace(hour=0, minute=0, second=0)
        for form in (lambda message: message, with_text_arguments, with_parts):
            try:
                text = _compile_jinja_template(self.source).render(
                    messages=[form(message) for message in chat["messages"][:count]],
                    tools=chat.get("tools"),
                    documents=None,
                    add_generation_prompt=prompt,
                    strftime_now=today.strftime,
                    **NAMED,
                )
            except Exception:
                continue
            if ASK["content"] in text or AGAIN["content"] in text:
                return text
        return None

    def hone(self, **keys):
        """By the name of each chat: its examples as lists of pieces, or why it is refused."""
        done = hone("check", "--json", show=1000, check=False, **self.keys, **keys)
        report = json.loads(done.stdout or "{}")
        found = {name: [] for name in CHATS} if report else dict.fromkeys(CHATS, done.stderr)
        for rows in report.get("bad_rows", []):
            found[list(CHATS)[rows["first"] - 1]] = rows["reason"]
        for shown in report.get("shown", []):
            found[list(CHATS)[int(shown["place"].split()[-1]) - 1]].append(shown["sequences"][0])
        return found


def with_text_arguments(message):
    calls = [
        each
        | {"function": {"name": "tide", "arguments": json.dumps(each["function"]["arguments"])}}
        for each in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def with_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}
