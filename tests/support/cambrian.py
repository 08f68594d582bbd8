"""A twin of Cambrian-1 in PyTorch, on transformers' Llama, CLIP and DINOv2, and tiny ones.

Its aggregator agrees with the original's, and its SigLIP and ConvNeXt with timm's.
"""

import json
import math
from pathlib import Path

import numpy
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from support.families import LLAMA
from support.llava import QUESTION, make_tokenizer, pictures_and_answers

IMAGE = -200
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
TOWER_NAMES = ["siglip", "clip", "dinov2", "convnext"]
SHAPE = dict(
    image_token_len=9,
    query_num_list=[9],
    num_query_group=1,
    vision_hidden_size=32,
    connector_depth=2,
    connector_only=False,
    num_of_vision_sampler_layers=2,
    start_of_vision_sampler_layers=0,
    stride_of_vision_sampler_layers=2,
    mm_vision_select_layer=-2,
)
AREAS = [9, 9, 36, 81]
SPECIAL = ("<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
END = 4


def group(**modules):
    return nn.ModuleDict(modules)


class TimmSiglip(nn.Module):
    def __init__(self, img_size, patch_size, embed_dim, depth, num_heads, mlp_ratio):
        super().__init__()
        width, wide, self.heads = embed_dim, int(embed_dim * mlp_ratio), num_heads
        self.patch_embed = group(proj=nn.Conv2d(3, width, patch_size, patch_size))
        self.pos_embed = nn.Parameter(torch.zeros(1, (img_size // patch_size) ** 2, width))
        self.blocks = nn.ModuleList(
            group(
                norm1=nn.LayerNorm(width, 1e-6),
                attn=group(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)),
                norm2=nn.LayerNorm(width, 1e-6),
                mlp=group(fc1=nn.Linear(width, wide), fc2=nn.Linear(wide, width)),
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, pixels):
        x = self.patch_embed.proj(pixels).flatten(2).mT + self.pos_embed
        for block in self.blocks:
            heads = (
                block.attn.qkv(block.norm1(x))
                .unflatten(2, (3, self.heads, -1))
                .permute(2, 0, 3, 1, 4)
            )
            x = x + block.attn.proj(
                functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            )
            x = x + block.mlp.fc2(functional.gelu(block.mlp.fc1(block.norm2(x))))
        return self.norm(x)


class MapNorm(nn.LayerNorm):
    def forward(self, maps):
        return super().forward(maps.movedim(1, 3)).movedim(3, 1)


class ConvNextBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = MapNorm(width, 1e-6)
        self.mlp = group(fc1=nn.Conv2d(width, 4 * width, 1), fc2=nn.Conv2d(4 * width, width, 1))
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, maps):
        wide = functional.gelu(self.mlp.fc1(self.norm(self.conv_dw(maps))))
        return maps + self.mlp.fc2(wide) * self.gamma[:, None, None]


class TimmConvNext(nn.Module):
    def __init__(self, depths, dims):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, dims[0], 4, 4), MapNorm(dims[0], 1e-6))
        self.stages = nn.ModuleList()
        for before, width, depth in zip([None, *dims], dims, depths, strict=False):
            halving = [MapNorm(before, 1e-6), nn.Conv2d(before, width, 2, 2)] if before else []
            blocks = [ConvNextBlock(width) for _ in range(depth)]
            self.stages.append(
                group(downsample=nn.Sequential(*halving), blocks=nn.Sequential(*blocks))
            )

    def forward(self, pixels):
        maps = [self.stem(pixels)]
        for stage in self.stages:
            maps.append(stage.blocks(stage.downsample(maps[-1])))
        return maps[1:]


class Tower(nn.Module):
    def __init__(self, config, pixels, area, layer):
        super().__init__()
        self.kind = config.get("model_type") or config["architecture"].split("_")[0]
        self.side, self.layer, self.pixels = math.isqrt(area), layer, pixels
        if self.kind == "vit":
            self.vision_tower = TimmSiglip(**config["model_args"])
            self.size, self.width = (config["model_args"][key] for key in ("img_size", "embed_dim"))
        elif self.kind == "convnext":
            self.vision_tower = TimmConvNext(**config["model_args"])
            self.size, self.width = (
                config["pretrained_cfg"]["input_size"][2],
                sum(config["model_args"]["dims"]),
            )
        else:
            own = transformers.AutoConfig.for_model(**config)
            network = transformers.AutoModel.from_config(own)
            self.vision_tower = group(vision_model=network) if "clip" in self.kind else network
            self.size, self.width = own.image_size, own.hidden_size

    def prepare(self, image):
        side = max(image.size)
        own_fill = self.kind in ("clip_vision_model", "dinov2")
        fill = tuple(int(255 * share) for share in (self.pixels["mean"] if own_fill else CLIP_MEAN))
        square = Image.new("RGB", (side, side), fill)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        values = torch.tensor(numpy.array(square.resize((self.size, self.size)))) / 255
        return (
            (values - torch.tensor(self.pixels["mean"])) / torch.tensor(self.pixels["std"])
        ).movedim(2, 0)

    def forward(self, image):
        """[side, side, width]"""
        pixels = self.prepare(image)[None]
        if self.kind == "clip_vision_model":
            found = self.vision_tower.vision_model(pixels, output_hidden_states=True).hidden_states[
                self.layer
            ][:, 1:]
        elif self.kind == "dinov2":
            found = self.vision_tower(pixels).last_hidden_state[:, 1:]
        else:
            found = self.vision_tower(pixels)
        if self.kind != "convnext":
            found = [found.mT.unflatten(2, (math.isqrt(found.shape[1]), -1))]
        scaled = [
            functional.interpolate(maps, (self.side, self.side), mode="bilinear") for maps in found
        ]
        return torch.cat(scaled, 1)[0].movedim(0, 2)


class SamplerLayer(nn.Module):
    def __init__(self, outer, width, sides):
        super().__init__()

        def linear(inputs=width, outputs=width):
            return nn.Linear(inputs, outputs, bias=False)

        self.proj_context, self.proj_in, self.norm = (
            linear(),
            linear(outer + width),
            nn.LayerNorm(width),
        )
        self.proj_out = group(linear_1=linear(), linear_2=linear(outputs=outer))
        names = ["q_proj", *(f"{kind}_proj_{n}" for n in range(len(sides)) for kind in "kv")]
        self.cross_attn = group(
            o_proj=linear(),
            **{name: nn.Sequential(nn.LayerNorm(width), linear()) for name in names},
        )
        for number, side in enumerate(sides):
            if side > 1:
                setattr(self, f"pos_embed_{number}", nn.Parameter(torch.randn(side * side, width)))

    def forward(self, queries, context, windows, seen):
        """Each window is [cells, keys, width], and `seen` is [cells, all keys]."""
        states = self.proj_in(
            torch.cat([queries, self.proj_context(context).expand(len(queries), -1)], 1)
        )
        placed = [window + getattr(self, f"pos_embed_{n}", 0) for n, window in enumerate(windows)]
        keys, values = (
            torch.cat([self.cross_attn[f"{kind}_proj_{n}"](own) for n, own in enumerate(placed)], 1)
            for kind in "kv"
        )
        heads = [
            each.unflatten(2, (16, -1)).transpose(1, 2)
            for each in (self.cross_attn.q_proj(states)[:, None], keys, values)
        ]
        attended = functional.scaled_dot_product_attention(
            *heads, attn_mask=seen[:, None, None]
        ).flatten(1)
        states = self.norm(states + self.cross_attn.o_proj(attended))
        return queries + self.proj_out.linear_2(functional.gelu(self.proj_out.linear_1(states)))


class Sampler(nn.Module):
    def __init__(self, depth, *sizes):
        super().__init__()
        self.layers = nn.ModuleList(SamplerLayer(*sizes) for _ in range(depth))

    def forward(self, queries, *beside):
        for layer in self.layers:
            queries = layer(queries, *beside)
        return queries


def shown(size, side):
    """The rows and the columns of a square grid that are more than an image's padding."""
    margin = (side - int(min(size) * (side / max(size)))) // 2
    within = slice(margin, side - margin)
    return (within, slice(None)) if size[0] > size[1] else (slice(None), within)


def windows_of(maps, size, cells):
    """Of the cells that show the image: each map's features there, and which of those are seen."""
    windows, seen = [], []
    for own in maps:
        mask = torch.zeros(*own.shape[:2], 1, dtype=torch.bool)
        mask[shown(size, len(own))] = True
        own, mask = (
            each.unflatten(1, (cells, -1))
            .unflatten(0, (cells, -1))
            .transpose(1, 2)[shown(size, cells)]
            .flatten(2, 3)
            .flatten(0, 1)
            for each in (own, mask)
        )
        windows.append(own)
        seen.append(mask[..., 0] | ~mask.any(1))
    return windows, torch.cat(seen, 1)


def two_layers(inputs, width, *more):
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), *more)


class Cambrian(transformers.LlamaForCausalLM):
    def __init__(self, config, towers):
        super().__init__(config)
        model, width, self.cells = (
            self.model,
            config.vision_hidden_size,
            math.isqrt(config.image_token_len),
        )
        model.vision_tower_aux_list = nn.ModuleList(towers)
        for number, tower in enumerate(towers):
            setattr(
                model,
                f"mm_projector_aux_{number}",
                two_layers(tower.width, width, nn.LayerNorm(width)),
            )
        sides = [tower.side // self.cells for tower in towers]
        model.vision_query = nn.Parameter(torch.randn(1, width))
        model.vision_sampler_0 = Sampler(config.connector_depth, width, width, sides)
        model.mm_projector = two_layers(width, config.hidden_size)
        model.image_newline = nn.Parameter(torch.randn(config.hidden_size))
        count = 0 if config.connector_only else config.num_of_vision_sampler_layers
        model.vision_sampler_layers = nn.ModuleList(
            Sampler(1, config.hidden_size, width, sides) for _ in range(count)
        )
        for number in range(count):
            block = (
                config.start_of_vision_sampler_layers
                + number * config.stride_of_vision_sampler_layers
            )
            model.layers[block].register_forward_hook(
                lambda _, __, states, n=number: self.update(n, states)
            )

    def update(self, number, states):
        states = states.clone()
        for row, places, beside in self.seen:
            states[row, places] = self.model.vision_sampler_layers[number](
                states[row, places], *beside
            )
        return states

    def see(self, image):
        model = self.model
        maps = [
            getattr(model, f"mm_projector_aux_{n}")(tower(image))
            for n, tower in enumerate(model.vision_tower_aux_list)
        ]
        beside = maps[0].mean((0, 1))[None], *windows_of(maps, image.size, self.cells)
        queries = model.vision_sampler_0(model.vision_query.expand(len(beside[2]), -1), *beside)
        rows = len(range(self.cells)[shown(image.size, self.cells)[0]])
        grid = model.mm_projector(queries).unflatten(0, (rows, -1))
        return torch.cat([grid, model.image_newline.expand(rows, 1, -1)], 1), beside

    def forward(self, input_ids, labels=None, attention_mask=None, pictures=(), **options):
        """An image's tokens have the id IMAGE."""
        embedded = self.model.embed_tokens(input_ids.clamp(min=0)).clone()
        rows, places = (input_ids == IMAGE).nonzero(as_tuple=True)
        self.seen = []
        for path in pictures:
            tokens, beside = self.see(Image.open(path).convert("RGB"))
            count = tokens.shape[0] * tokens.shape[1]
            embedded[rows[0], places[:count]] = tokens.flatten(0, 1)
            self.seen.append(
                (rows[0], places[:count].view(len(tokens), -1)[:, :-1].flatten(), beside)
            )
            rows, places = rows[count:], places[count:]
        assert len(rows) == 0
        options |= dict(inputs_embeds=embedded, use_cache=False)
        return super().forward(labels=labels, attention_mask=attention_mask, **options)


def read_json(path):
    return json.loads(path.read_text())


def tower_in(folder):
    """Its config, and its pixels' mean and deviation."""
    config = read_json(folder / "config.json")
    if "pretrained_cfg" in config:
        return config, config["pretrained_cfg"]
    settings = read_json(folder / "preprocessor_config.json")
    return config, dict(mean=settings["image_mean"], std=settings["image_std"])


def build(config, towers):
    own = transformers.LlamaConfig(
        **{key: value for key, value in config.items() if key != "model_type"}
    )
    areas, layer = config["mm_vision_tower_aux_token_len_list"], config["mm_vision_select_layer"]
    return Cambrian(
        own, [Tower(*tower, area, layer) for tower, area in zip(towers, areas, strict=True)]
    )


def load(folder):
    """It takes the towers that the files lack from the folders that the config names."""
    config = read_json(folder / "config.json")
    weights = {}
    for file in folder.glob("model*.safetensors"):
        weights |= load_file(file)
    towers = []
    for number, name in enumerate(config["mm_vision_tower_aux_list"]):
        start = f"model.vision_tower_aux_list.{number}.vision_tower."
        if any(key.startswith(start) for key in weights):
            entry = config["mm_vision_tower_aux_configs"][number]
            towers.append((entry["config"], entry))
            continue
        towers.append(tower_in(Path(name)))
        start += "vision_model." if "clip" in towers[-1][0].get("model_type", "") else ""
        own = load_file(Path(name) / "model.safetensors")
        weights |= {
            start + key.removeprefix("vision_model."): value
            for key, value in own.items()
            if "head." not in key
        }
    model = build(config, towers)
    model.load_state_dict(weights)
    return model


def disturbed(module):
    return {
        name: tensor + 0.1 * torch.randn_like(tensor)
        for name, tensor in module.state_dict().items()
    }


def make_towers(folder):
    """Each has its own resolution, and the ConvNeXt's maps have odd sides."""
    torch.manual_seed(0)
    vit = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
    for name, config, mean in [
        (
            "clip",
            transformers.CLIPVisionConfig(**vit, image_size=12, intermediate_size=24),
            CLIP_MEAN,
        ),
        (
            "dinov2",
            transformers.Dinov2Config(**vit, image_size=20, use_swiglu_ffn=True),
            [0.485, 0.456, 0.406],
        ),
    ]:
        network = transformers.AutoModel.from_config(config)
        network.load_state_dict(disturbed(network))
        network.save_pretrained(folder / name)
        (folder / name / "preprocessor_config.json").write_text(
            json.dumps(dict(image_mean=mean, image_std=[0.2, 0.3, 0.25]))
        )
    siglip = dict(img_size=18, patch_size=4, embed_dim=16, depth=2, num_heads=2, mlp_ratio=1.5)
    for name, architecture, kind, sizes in [
        ("siglip", "vit_base_patch16_siglip_224", TimmSiglip, siglip),
        ("convnext", "convnext_atto", TimmConvNext, dict(depths=[1, 2, 1, 1], dims=[8, 8, 16, 16])),
    ]:
        (folder / name).mkdir(parents=True)
        save_file(
            disturbed(kind(**sizes)) | {"head.fc.bias": torch.ones(3)},
            folder / name / "model.safetensors",
        )
        pixels = dict(input_size=[3, 44, 44], mean=[0.5] * 3, std=[0.5] * 3)
        config = dict(architecture=architecture, model_args=sizes, pretrained_cfg=pixels)
        (folder / name / "config.json").write_text(json.dumps(config))
    return [str(folder / name) for name in TOWER_NAMES]


TEXT = LLAMA | dict(
    vocab_size=320, max_position_embeddings=1024, num_hidden_layers=3, eos_token_id=END
)


def save_tokenizer(folder):
    tokenizer = make_tokenizer(SPECIAL)
    tokenizer.eos_token = SPECIAL[END]
    tokenizer.save_pretrained(folder)


def make_published(folder, towers, names=None, **changes):
    """As the original saves one: it only names its towers, and has no chat template of its own."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TEXT).to_dict() | SHAPE | changes
    config |= dict(
        model_type="cambrian_llama",
        architectures=["CambrianLlamaForCausalLM"],
        mm_projector_type="sva",
    )
    config |= dict(
        mm_vision_tower_aux_list=names or towers, mm_vision_tower_aux_token_len_list=AREAS
    )
    weights = disturbed(build(config, [tower_in(Path(name)) for name in towers]))
    folder.mkdir(exist_ok=True)
    save_file(
        {name: value for name, value in weights.items() if "aux_list" not in name},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


def prompt_ids(model, paths, question=QUESTION):
    """In the form `chatml_direct`, with a short system message."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    cells = math.isqrt(read_json(model / "config.json")["image_token_len"])
    ids = tokenizer.encode("<|im_start|>system\nLook.<|im_end|><|im_start|>user\n")
    for number, path in enumerate(paths, 1):
        rows, columns = (len(range(cells)[part]) for part in shown(Image.open(path).size, cells))
        ids += [IMAGE] * rows * (columns + 1) + (
            tokenizer.encode("\n") if number < len(paths) else []
        )
    rest = f"{chr(10) if paths else ''}{question}<|im_end|><|im_start|>assistant\n"
    return ids + tokenizer.encode(rest)


def chat_rows(folder, model, counts, seed=0):
    """As Cambrian's data files have them under `typed`, with the marks after the question."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    rows = []
    for index, (paths, answer) in enumerate(pictures_and_answers(folder, counts, seed)):
        count = len(paths)
        turns = [("system", "Look."), ("human", QUESTION + "\n<image>" * count), ("gpt", answer)]
        typed = dict(
            id=index, conversations=[{"from": role, "value": text} for role, text in turns]
        )
        asked, told = prompt_ids(model, paths), [*tokenizer.encode(answer), END]
        typed |= {"image": paths[0] if count == 1 else paths} if paths else {}
        rows.append(
            dict(
                input_ids=asked + told,
                labels=[-100] * len(asked) + told,
                pictures=paths,
                typed=typed,
            )
        )
    return rows
