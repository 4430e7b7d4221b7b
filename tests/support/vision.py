"""Tiny random models that see images, with their real templates, and what plain transformers makes of a row."""

import base64
import io
import json
import os
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import is_torchvision_available

from tests.support.models import ARCHITECTURES, tokenizer

_TEXT = ARCHITECTURES["llama"] | {"initializer_range": 0.1}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.1}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def _qwen(template, processor, text, tower):
    return {
        "template": template,
        "tokens": _QWEN_TOKENS,
        "config": {"text_config": _TEXT | {"rope_parameters": _MROPE} | text, "vision_config": _QWEN_TOWER | tower},
        "pixels": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}),
        "processor": (processor, {}),
    }


def _idefics(name, template):
    tiles = {f"tile_{row}_{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    return {
        "template": template,
        "stop": "<end_of_utterance>",
        "tokens": {"image_token": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"} | tiles,
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP | {"image_size": 128, "patch_size": 16},
            "scale_factor": 4,
        },
        "pixels": (name, {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}),
        "processor": (name, {"image_seq_len": 4}),
    }


_QWEN3 = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_HYBRID = ARCHITECTURES["qwen3_5_text"] | {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}
FAMILIES = {
    "idefics3": _idefics("Idefics3", "smolvlm"),
    "smolvlm": _idefics("SmolVLM", "smolvlm"),
    "qwen2_5_vl": _qwen("qwen2_5_vl", "Qwen2_5_VL", {}, {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen("qwen3_vl", "Qwen3VL", {}, _QWEN3),
    "qwen3_vl_moe": _qwen("qwen3_vl", "Qwen3VL", _EXPERTS, _QWEN3),
    "qwen3_5": _qwen("qwen3_5_nothink", "Qwen3VL", _HYBRID, {"num_position_embeddings": 16}),
    "qwen3_5_moe": _qwen(
        "qwen3_5_nothink",
        "Qwen3VL",
        _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
        {"num_position_embeddings": 16},
    ),
    "gemma3": {  # an image is longer than the window
        "template": "gemma3",
        "stop": "<end_of_turn>",
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        | {"turn": "<start_of_turn>"},
        "config": {
            "text_config": _TEXT | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "pixels": ("Gemma3", {"size": {"height": 32, "width": 32}}),
        "processor": ("Gemma3", {"image_seq_length": 16}),
    },
    "mistral3": {
        "template": "{{ bos_token }}{% for m in messages %}{{ '[INST]' if m.role == 'user' }}"
        "{% if m.content is string %}"
        "{{ m.content }}{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '[IMG]' }}{% endfor %}"
        "{% endif %}{{ '[/INST]' if m.role == 'user' else eos_token }}{% endfor %}",
        "stop": "</s>",
        "tokens": {
            "image_token": "[IMG]",
            "row": "[IMG_BREAK]",
            "end": "[IMG_END]",
            "ask": "[INST]",
            "tell": "[/INST]",
        },
        "config": {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _SIGLIP | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        },
        "pixels": ("Pixtral", {"size": {"longest_edge": 64}, "patch_size": 4}),
        "processor": ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    },
}


@cache
def processor_class(name):
    """Pixtral's imports torchvision for one function, which its twin on Pillow has too."""
    if name != "Pixtral" or is_torchvision_available():
        return getattr(transformers, f"{name}Processor")
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


@contextmanager
def without_videos():
    """Their processors need torchvision and num2words."""
    with (
        patch.object(ProcessorMixin, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        yield


@cache
def seeing(family="idefics3"):
    """The folder of a model with its tokenizer and its processor."""
    kind, folder, words = FAMILIES[family], Path(tempfile.mkdtemp(dir=os.environ["HF_HOME"])), tokenizer()
    words.add_special_tokens({"eos_token": kind.get("stop", "<|im_end|>")})
    words.add_tokens(list(kind["tokens"].values()), special_tokens=True)
    template = kind["template"]
    words.chat_template = (
        template if "{" in template else (files("trl") / f"chat_templates/{template}.jinja").read_text()
    )
    words.save_pretrained(folder)
    named = {name: token for name, token in kind["tokens"].items() if name.endswith("_token")}
    AutoTokenizer.from_pretrained(folder, extra_special_tokens=named).save_pretrained(folder)
    ids = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": words.eos_token_id, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **kind["config"] | {"text_config": kind["config"]["text_config"] | ids})
    for name, token in named.items():
        setattr(config, f"{name}_id", words.convert_tokens_to_ids(token))
    config.pad_token_id = 0
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if "projection" in name or ("projector" in name and parameter.ndim > 1):  # Gemma's starts at zero
                torch.nn.init.normal_(parameter, std=0.1)
    model.generation_config.eos_token_id = words.eos_token_id
    model.save_pretrained(folder)
    getattr(transformers, f"{kind['pixels'][0]}ImageProcessorPil")(**kind["pixels"][1]).save_pretrained(folder)
    name, settings = kind["processor"]
    (folder / "processor_config.json").write_text(json.dumps(settings | {"processor_class": f"{name}Processor"}))
    return folder


def processor_of(family, folder=None):
    name, settings = FAMILIES[family]["processor"]
    folder, kind = folder or seeing(family), processor_class(name)
    words, videos = AutoTokenizer.from_pretrained(folder), "video_processor" in kind.get_attributes()
    with without_videos():
        parts = AutoImageProcessor.from_pretrained(folder, backend="pil"), words, *[None] * videos
        return kind(*parts, chat_template=words.chat_template, **settings)


def photo(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def png(seed, size=(40, 24)):
    photo(seed, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


def write_photos(work, count=6):
    """0.png and so on. Two in three are of one size, and so have the same tokens."""
    for number in range(count):
        work.write(f"{number}.png", png(number, (24, 48) if number % 3 == 2 else (40, 24)))


ROWS = [
    {"images": ["0.png"], "prompt": "What is 12 plus 7?", "response": "It is 19."},
    {"images": ["0.png"], "prompt": "Hello there!", "response": "Hello"},
    {"images": ["1.png"], "prompt": "What is 12 plus 7?", "response": "It is 12."},
    {"images": ["2.png", "0.png"], "prompt": "The user asks", "response": "and the assistant answers."},
    {"images": [], "prompt": "What is 12 plus 7?", "response": "It is 7."},
]


def plain_inputs(processor, row, folder, answered=False, **options):
    """What transformers gives the model for one of `ROWS`. With the answer, through its stop token, and with labels."""
    parts = [*({"type": "image"} for _ in row["images"]), {"type": "text", "text": row["prompt"]}]
    words = processor.tokenizer
    text = words.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False)
    images = [[Image.open(Path(folder, name)) for name in row["images"]]] if row["images"] else None
    inputs = dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **options))
    if not answered:
        return inputs
    lead = " " if text.endswith("Assistant:") else ""
    answer = torch.tensor([words.encode(lead + row["response"] + words.eos_token, add_special_tokens=False)])
    inputs["labels"] = torch.cat([torch.full_like(inputs["input_ids"], -100), answer], 1)
    endings = {"input_ids": answer, "attention_mask": answer * 0 + 1}
    endings |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), answer * 0)
    return inputs | {name: torch.cat([inputs[name], end], 1) for name, end in endings.items() if name in inputs}
