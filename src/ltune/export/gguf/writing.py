"""Writing a model, or an adapter alone, as a GGUF file. One tensor is in memory at a time."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig

from ltune.errors import require
from ltune.export.gguf.families import Layout, layout_of
from ltune.export.gguf.vocabulary import Vocabulary
from ltune.export.gguf_header import WEIGHTS_KEY
from ltune.model.weights import as_tensors
from ltune.reports.serving import adapter_options, obstacle_to_serving
from ltune.run.run import Run
from ltune.run.tensors import read_safetensors

_MERGE = "Use --format gguf, which merges it."
_ROWS = 1024
"""So many are in float32 at once."""


@contextmanager
def _file(output: Path, layout: Layout, name: str, run: Run) -> Iterator[Any]:
    import gguf

    with closing(gguf.GGUFWriter(output, layout.architecture)) as writer, TemporaryFile(dir=output.parent) as tensors:
        writer.temp_file = tensors  # the library's own is in the temp folder, which may be small, or in memory
        writer.add_name(name)
        writer.add_string(WEIGHTS_KEY, run.digest)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_tensor(writer: Any, name: str, tensor: Tensor, kind: str) -> None:
    import gguf

    fits_blocks = kind != "q8_0" or tensor.shape[-1] % 32 == 0
    stored = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 else kind.upper() if fits_blocks else "F16"]
    parts = tensor.split(_ROWS) if tensor.ndim > 1 else [tensor]
    require(
        stored.name != "F16" or all(part.half().isfinite().all() for part in parts),
        f"{name} has values that f16 cannot hold. Use --gguf_type bf16.",
    )
    rounded = [gguf.quants.quantize(part.float().contiguous().numpy(), stored) for part in parts]
    writer.add_tensor(name, np.concatenate(rounded), raw_dtype=stored)


def write_model(folder: Path, output: Path, kind: str, run: Run, vocabulary: Vocabulary) -> None:
    """The model in `folder`, with the run's tokenizer."""
    import gguf

    layout = layout_of(AutoConfig.from_pretrained(folder))  # merging may have untied the output layer
    with _file(output, layout, vocabulary.model_name(), run) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in layout.settings().items():
            adders[type(value)](f"{layout.architecture}.{key}", value)
        vocabulary.write(writer, layout.config.vocab_size)
        for factors in layout.rotary_factors().items():
            _add_tensor(writer, *factors, kind)
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as tensors:
                for key in tensors.offset_keys():
                    if name := layout.name(key):
                        _add_tensor(writer, name, layout.converted(name, tensors.get_tensor(key)), kind)


def write_adapter(folder: Path, output: Path, kind: str, run: Run, layout: Layout) -> None:
    """The adapter in `folder`, which llama.cpp adds to a GGUF file of the base as it runs."""
    obstacle = obstacle_to_serving(run, folder)
    require(not obstacle, f"llama.cpp cannot load this adapter alone: {obstacle}. {_MERGE}")
    options = adapter_options(folder)
    alpha = options["lora_alpha"] * (math.sqrt(options["r"]) if options.get("use_rslora") else 1)
    with _file(output, layout, run.folder.path.name, run) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", alpha)
        for key, tensor in as_tensors(read_safetensors(folder / "adapter_model.safetensors")).items():
            module, _, matrix = key.removesuffix(".weight").rpartition(".")
            name = layout.name(f"{module}.weight")
            require(
                name and name.startswith("blk."),
                f"This adapter changes {module.rpartition('.')[2]}, which is outside the decoder's layers. {_MERGE}",
            )
            assert name
            converted = layout.converted(name, tensor) if matrix == "lora_B" else tensor
            _add_tensor(writer, f"{name}.{matrix.lower()}", converted, kind)
