"""The server's HTTP face: OpenAI's client, plain requests, a browser, and a model that chats."""

import contextlib
import http.client
import json
import shutil
import ssl

import httpx2
import openai
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.models import make_model

TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{%- if loud %}LOUD {% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{{- {"name": call.function.name, "arguments": call.function.arguments} | tojson -}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def make_chatter(folder, **changes):
    """A byte is a token, so a character can have several."""
    special = ["<|im_end|>", "<|im_start|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    words.add_special_tokens(special)
    sizes = dict(vocab_size=len(pieces), hidden_size=64, max_position_embeddings=512)
    make_model(folder, **sizes | dict(eos_token_id=0, bos_token_id=None) | changes)
    PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=TEMPLATE, eos_token=special[0]
    ).save_pretrained(folder)
    return folder


def said(question, answer=None):
    messages = [{"role": "user", "content": question}]
    return messages + ([{"role": "assistant", "content": answer}] if answer else [])


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def secret_of(cluster, user):
    return (cluster.credentials(user) / "token").read_text().strip() if cluster.secrets else "any"


def trust(cluster):
    authority = cluster.secrets and cluster.secrets / "admin" / "ca.crt"
    return ssl.create_default_context(cafile=authority)


def openai_client(cluster, user="admin", transport=None, max_retries=0):
    return openai.OpenAI(
        base_url=f"{cluster.url}/v1",
        api_key=secret_of(cluster, user),
        http_client=httpx2.Client(verify=trust(cluster), trust_env=False, transport=transport),
        max_retries=max_retries,
        timeout=90,
        _strict_response_validation=True,
    )


def connect(cluster, context=None):
    if not cluster.secrets:
        return http.client.HTTPConnection(cluster.http_address, timeout=30)
    context = context or trust(cluster)
    return http.client.HTTPSConnection(cluster.http_address, context=context, timeout=30)


def fetch(cluster, method, path, body=None, user="admin", **headers):
    """The response, with its `body`. Without a user, it sends no token."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if user:
        headers.setdefault("Authorization", f"Bearer {secret_of(cluster, user)}")
    with contextlib.closing(connect(cluster)) as connection:
        connection.request(
            method, path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        response = connection.getresponse()
        response.body = response.read()
        return response


@contextlib.contextmanager
def chromium():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
