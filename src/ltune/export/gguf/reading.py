"""A GGUF file's weights, as rounded as they are there, back in a model of transformers."""

import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ltune.errors import UserError, first_line, require
from ltune.export.gguf.families import Layout
from ltune.export.shards import save_in_shards


class ModelFile:
    """Opening it checks that it has the model's tensors, and reads none."""

    def __init__(self, path: Path, layout: Layout, size: int) -> None:
        """`size` is the tokenizer's."""
        import gguf

        try:
            self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        except (ValueError, IndexError, KeyError) as error:
            raise UserError(f"--export: {path} is damaged ({first_line(error)}). Export it again.") from None
        shapes = {name: tuple(tensor.shape[::-1].tolist()) for name, tensor in self._tensors.items()}
        config = copy.deepcopy(layout.config)
        config.vocab_size = max(size, shapes.get("token_embd.weight", (0,))[0])
        config.tie_word_embeddings = "output.weight" not in shapes
        with torch.device("meta"):
            self._skeleton = AutoModelForCausalLM.from_config(config)
        self._layout = layout
        wanted = {layout.name(key): tuple(weight.shape) for key, weight in self._skeleton.named_parameters()}
        found = {name: shape for name, shape in shapes.items() if not name.startswith("rope_")}
        misfits = sorted(str(name) for name, _ in wanted.items() ^ found.items())
        require(not misfits, f"--export: {path} is not of this run's model, as {''.join(misfits[:1])} shows.")

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        import gguf

        def read(key: str) -> dict[str, torch.Tensor]:
            stored = self._tensors[self._layout.name(key)]
            values = torch.tensor(gguf.quants.dequantize(stored.data, stored.tensor_type))
            return {key: self._layout.restored(stored.name, values).to(dtype)}

        save_in_shards(self._skeleton, map(read, dict(self._skeleton.named_parameters())), folder)
