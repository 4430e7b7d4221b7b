"""The model: sequences in, log-probabilities out, by the plain path or the fast one."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ltune.config import Config, ModelConfig
from ltune.errors import require
from ltune.hub import load_architecture, max_positions
from ltune.images.families import FAMILIES, blindness
from ltune.model import batches
from ltune.model.device import autocast, compute_dtype, to_device
from ltune.model.gradient_checkpointing import Checkpointing, choices, decoder_layers, in_tiles, recomputed
from ltune.model.hardware import Hardware, hardware_of
from ltune.model.hybrids.fla import FLA
from ltune.model.hybrids.functions import STATELESS_SCAN, wrap_recurrences
from ltune.model.hybrids.gated_norm import gated_norm_forwards
from ltune.model.hybrids.row import Row, running_on
from ltune.model.kernels import attention
from ltune.model.kernels.attention import Declined
from ltune.model.kernels.compiling import compiled, compiled_norms
from ltune.model.kernels.cross_entropy import Fused, Head, Plain, Predictions
from ltune.model.kernels.dense import Copy, Kept, dense_copies, inference_linears
from ltune.model.kernels.forest import build_forest
from ltune.model.kernels.fused_layer import FusedLayer, inference_layers
from ltune.model.kernels.fused_lora import fused_lora_forwards, gated, is_fusable, is_gated_mlp
from ltune.model.kernels.grouped_experts import GROUPED_EXPERTS, grouped_forwards
from ltune.model.kernels.layer_parts import can_fuse
from ltune.model.kernels.matmuls import Matmul, onednn_matmul, torch_matmul
from ltune.model.loading.adapter import make_trainable
from ltune.model.loading.base import load_base, load_skeleton, resolve_load_as
from ltune.model.loading.sharing import SharedBases
from ltune.model.loading.towers import decoder_name
from ltune.model.output import Output
from ltune.model.positions import correct_positions, counts_positions
from ltune.model.vision.scene import Part, Scene
from ltune.model.vision.tower import Tower
from ltune.types import Example, Forward, Sequence, Vocabulary

SpeedUps = frozenset[str]
"""The speed-ups in use: keys of `model.speed`, `GROUPED_EXPERTS`, and the CUDA kernels `attention.VARLEN` and `FLA`."""
SINGLE_ROWS = "single_rows"
"""Among the speed-ups, the opposite of one: the model cannot even be trusted with a padded batch."""


class Network(nn.Module):
    """The loss is computed inside `forward`, since under FSDP the head's weights exist only there."""

    def __init__(self, model: nn.Module, config: Config, vocabulary: Vocabulary, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.vocabulary, self.dtype = model, vocabulary, dtype
        self.speed_ups: SpeedUps = frozenset()
        self.checkpointing = Checkpointing()
        self.max_batchable_length: int | None = None
        """A longer row would change the other rows of its batch."""
        self.is_checked_on_images = False
        """Whether the start-up checks, the engine's too, cover images."""
        self._own_forwards: dict[nn.Module, Forward] = {}
        self._patches: dict[nn.Module, Forward] = {}
        self._dense: dict[nn.Module, Copy] = {}
        self._is_unpatched = False
        correct_positions(model)
        self._eager = config.model.attention == "eager"
        self._decoder_name = decoder_name(self.language_model)
        self.layers = tuple(decoder_layers(self.language_model, self.decoder))
        self.recurrences = wrap_recurrences(self.decoder)
        """The names of transformers' convolutions and scans, as far as this model has them."""
        self.has_states = bool(self.recurrences) or any(map(counts_positions, self.decoder.modules()))
        """Whether a token needs more of those before it than their keys and values."""
        self._plain_attention = self._attending.config._attn_implementation
        self._takes_positions = "position_ids" in inspect.signature(self.language_model.forward).parameters
        is_blind = blindness(config.model, self.language_model.config)
        self.tower = None if is_blind else Tower(self.language_model, config, dtype)

    @classmethod
    def load(
        cls,
        config: Config,
        vocabulary: Vocabulary,
        device: torch.device,
        dtype: torch.dtype,
        quantize_on: torch.device | None = None,
        bases: SharedBases | None = None,
    ) -> "Network":
        """With `device` meta, only the shapes. Random weights follow from the seed, so every rank draws the same.

        `quantize_on` is where weights are quantized, if not on `device`.
        """
        options = resolve_load_as(config.model, vocabulary)
        known = vocabulary.size if options.from_scratch else load_architecture(options).get_text_config().vocab_size
        stored = torch.float32 if options.lora is None or options.dtype == "float32" else dtype
        with torch.random.fork_rng([device] if hardware_of(device).has_own_memory else []):
            torch.manual_seed(config.seed_everything)
            shapes_only = device.type == "meta"
            if shapes_only:
                base = load_skeleton(options, vocabulary)
            else:
                base = (bases.load if bases else load_base)(options, vocabulary, device, stored, quantize_on or device)
            with device if shapes_only else nullcontext():
                model = make_trainable(base, options, vocabulary, known)
        network = cls(model, config, vocabulary, dtype).train()
        network._check_tower(options)
        return network

    def _check_tower(self, options: ModelConfig) -> None:
        tower, remedy = self.tower, "Set model.adapter.merge to true."
        if not options.adapter or options.adapter.merge:
            remedy = "Name some of its layers in model.lora.target_modules." if tower else "Remove the key."
        for key, is_met in (
            ("tower_adapter", tower and tower.has_adapter),
            ("train_projector", tower and tower.trains_projectors),
        ):
            message = f"model.{key} is true, but nothing of that part would train. {remedy}"
            require(is_met or not getattr(options, key), message, f"model.{key}")

    @property
    def language_model(self) -> PreTrainedModel:
        """The transformers model. PEFT puts its layers inside it, so they run with it."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def decoder(self) -> PreTrainedModel:
        """From tokens to hidden states, without the head or any tower."""
        return self.language_model.get_submodule(self._decoder_name)

    @property
    def _attending(self) -> PreTrainedModel:
        """The model whose attention a speed-up replaces. A tower's stays as it is."""
        model = self.language_model
        return self.decoder if "text_config" in model.config.sub_configs else model

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.device)

    @cached_property
    def max_positions(self) -> int:
        return max_positions(self.language_model.config) or 2**31

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    @property
    def trains_token_rows(self) -> bool:
        return any("trainable_tokens" in name for name in self.trainable())

    def checkpointing_choices(self, config: Config, hardware: Hardware) -> list[Checkpointing]:
        can_tile = any(map(is_gated_mlp, self.decoder.modules()))
        return choices(config.model.gradient_checkpointing, len(self.layers), can_tile, hardware.has_own_memory)

    @property
    def _matmul(self) -> Matmul:
        return onednn_matmul if "onednn" in self.speed_ups else torch_matmul

    def unsupported_reason(self, speed_up: str, hardware: Hardware | None = None) -> str | None:
        """Why a speed-up cannot apply to this model, as far as its structure tells."""
        model, text = self.language_model, self._attending
        match speed_up:
            case "flatten" if not (text.is_backend_compatible() or text._can_set_attn_implementation()):
                return "its attention cannot be replaced"
            case "share_prefixes" if STATELESS_SCAN in self.recurrences:
                return "its Mamba layers cannot go on from a prefix's state"
            case "grouped_experts" if not grouped_forwards(self.decoder):
                return "it has no stacks of experts"
            case "fused_loss" if isinstance(model.get_output_embeddings(), LoraLayer):
                return "its output layer has an adapter"
            case "fused_lora" if not any(map(is_fusable, model.modules())):
                return "it has no plain LoRA layers"
            case "fused_layer" if not (self.layers and all(can_fuse(layer, self.dtype) for layer in self.layers)):
                return (
                    "it needs one of the families in docs/models.md, in whose layers only plain LoRA of one rank trains"
                )
            case "onednn" if not (hardware or self.hardware).has_onednn(self.dtype):
                return "it needs an x86 CPU, and float32 unless that CPU has bfloat16"
        return None

    def use(self, speed_ups: SpeedUps, forwards: dict[nn.Module, Forward] | None = None) -> None:
        """Switch speed-ups on and off. It raises `Declined` for one that cannot apply to this model.

        `forwards` take the place of theirs.
        """
        if reason := next(filter(None, map(self.unsupported_reason, sorted(speed_ups))), None):
            raise Declined(reason)
        self.unpatch()
        if "flatten" in speed_ups:  # transformers checks the name, and may refuse it
            self._attending.set_attn_implementation(attention.NAME)
        self.speed_ups = speed_ups
        self._patches = self._forwards() if forwards is None else forwards
        self.unpatch(False)

    def _forwards(self) -> dict[nn.Module, Forward]:
        """What runs in the place of these modules' own, for the speed-ups and the checkpointing that are set."""
        model, speed_ups, (recomputed_layers, tiled, offloaded) = self.model, self.speed_ups, self.checkpointing
        compiling, patches = "compile" in speed_ups, dict[nn.Module, Forward]()
        if compiling:
            patches |= compiled_norms(model)
        if "fused_lora" in speed_ups:
            patches |= fused_lora_forwards(model, self._matmul, compiled(gated) if compiling else gated)
        if GROUPED_EXPERTS in speed_ups:
            patches |= grouped_forwards(self.decoder)
        if "fused_layer" in speed_ups:
            fused = partial(FusedLayer, hardware=self.hardware, matmul=self._matmul, compiling=compiling, tiled=tiled)
            patches |= {layer: fused(layer, is_last=layer is self.layers[-1]) for layer in self.layers}
            patches |= gated_norm_forwards(self.decoder, self.hardware)
        for mlp in filter(is_gated_mlp, self.decoder.modules()) if tiled else ():
            patches[mlp] = partial(in_tiles, patches.get(mlp, mlp.forward))
        for layer in self.layers[:recomputed_layers]:
            patches[layer] = partial(recomputed, patches.get(layer, layer.forward), offloaded)
        return patches

    def set_checkpointing(self, checkpointing: Checkpointing) -> None:
        self.checkpointing = checkpointing
        self.use(self.speed_ups)

    def unpatch(self, unpatched: bool = True) -> None:
        """Unpatched, the model is a plain one for whoever calls it. This is cheap enough for every step."""
        if unpatched == self._is_unpatched:
            return
        if not unpatched:
            self._own_forwards = {module: module.forward for module in self._patches if "forward" in vars(module)}
        for module, forward in self._patches.items():
            if not unpatched:
                module.forward = forward
            elif module in self._own_forwards:
                module.forward = self._own_forwards[module]
            else:
                del module.forward
        if "flatten" in self.speed_ups:
            self._attending.config._attn_implementation = self._plain_attention if unpatched else attention.NAME
        self._is_unpatched = unpatched

    def train(self, mode: bool = True) -> "Network":
        """Unpatched, since transformers sets the `forward` of some modules anew for each mode."""
        was_unpatched = self._is_unpatched
        self.unpatch()
        super().train(mode)
        self.unpatch(was_unpatched)
        return self

    @contextmanager
    def patched(self) -> Iterator[None]:
        """The speed-ups are in place for these passes, forward and backward."""
        was_unpatched = self._is_unpatched
        self.unpatch(False)
        try:
            yield
        finally:
            self.unpatch(was_unpatched)

    def keep_dense(self, kept: Kept | None = None) -> "Network":
        """`inference` then dequantizes nothing, as far as memory allows.

        Without `kept`, the model must train no more. With it, the adapters stay apart, and may go on training.
        """
        if not self._dense:
            with_adapters = "fused_lora" in self.speed_ups
            self._dense = dense_copies(self.model, self.dtype, self._matmul, with_adapters, kept, self.hardware)
        return self

    def drop_dense(self) -> None:
        self._dense = {}

    @property
    def keeps_dense(self) -> bool:
        return bool(self._dense)

    @contextmanager
    def attending(self, name: str) -> Iterator[None]:
        """With another registered attention function, for a model that `flatten` has shown to take one."""
        config = self._attending.config
        before, config._attn_implementation = config._attn_implementation, name
        try:
            yield
        finally:
            config._attn_implementation = before

    def _attends_plainly(self) -> bool:
        return self._attending.config._attn_implementation == self._plain_attention

    def _inference_forwards(self) -> dict[nn.Module, Forward]:
        linears = inference_linears(self.model, self.dtype, self._matmul, "fused_lora" in self.speed_ups, self._dense)
        layers = self.layers if "fused_layer" in self.speed_ups else ()
        experts = grouped_forwards(self.decoder) if GROUPED_EXPERTS in self.speed_ups else {}
        return inference_layers(layers, self.dtype, linears, self._attends_plainly) | linears | experts

    @contextmanager
    def inference(self, plain: bool = False) -> Iterator[PreTrainedModel]:
        """The model as `generate` needs it: ordinary attention, no dropout and no gradients. `plain`: no speed-ups."""
        speed_ups, training, was_unpatched = self.speed_ups, self.training, self._is_unpatched
        self.use(frozenset(), {} if plain else self._inference_forwards())
        self.eval()
        try:
            with torch.no_grad(), autocast(self.device, self.dtype):
                yield self.language_model
        finally:
            self.use(speed_ups)
            self.train(training)
            self.unpatch(was_unpatched)

    def scoring_budget(self, most_examples: int | None = None) -> batches.Budget:
        """For passes that keep no activations, outside a run's own plan."""
        return batches.Budget(8192, self.hardware.micro_batch_tokens, most_examples)

    def split(self, examples: list[Example], budget: batches.Budget, coupled: bool = False) -> list[list[Sequence]]:
        """The micro-batches in which each sequence gets what it would get alone."""
        flatten, share_prefixes = "flatten" in self.speed_ups, "share_prefixes" in self.speed_ups
        return batches.split(examples, budget, flatten, share_prefixes, coupled, self.batch_length_limit)

    @property
    def batch_length_limit(self) -> int | None:
        """A longer sequence needs a pass of its own."""
        return 1 if SINGLE_ROWS in self.speed_ups else self.max_batchable_length

    def forward(
        self,
        sequences: list[Sequence],
        read: Callable[[Output], Any] | None = Output.next_token_sums,
        reads_untrained: bool = False,
    ) -> Any:
        """What `read` makes of one micro-batch. Only with `reads_untrained` does every token have a prediction."""
        if read is None:
            return self._embeddings(sequences)
        device, limit = self.device, self.batch_length_limit
        one_by_one = limit and any(s.follows for s in sequences) and any(len(s.ids) > limit for s in sequences)
        slots: list[NDArray[np.int64]] = []
        parts: list[Tensor] = []
        with self.patched(), autocast(device, self.dtype), self.tower.in_every_pass() if self.tower else nullcontext():
            for group in [[sequence] for sequence in sequences] if one_by_one else [sequences]:
                predicting = None if reads_untrained else [np.append(s.trained[1:], False) for s in group]
                places, states = self._pass(group, predicting, "fused_loss" in self.speed_ups)
                slots += [place + sum(map(len, parts)) for place in places]
                parts.append(states)
            states = torch.cat(parts) if one_by_one else parts[0]
            predictions: Predictions = Plain(states)
            if "fused_loss" in self.speed_ups:
                head = Head.of(self.language_model, self._matmul, self.hardware.chunk_logits)
                predictions = Fused(states, head, compute_dtype(states))
        with torch.autocast(device.type, enabled=False):
            return read(Output(sequences, slots, predictions, device))

    def embed(self, sequences: list[Sequence]) -> Tensor:
        """[sequences, hidden size], in float32: the mean last state of each one's trained tokens, of equally many."""
        return self(sequences, None)  # through `forward`, before which FSDP gathers the weights

    def _embeddings(self, sequences: list[Sequence]) -> Tensor:
        with self.patched(), autocast(self.device, self.dtype):
            slots, states = self._pass(sequences, [sequence.trained for sequence in sequences], headless=True)
        pooled = np.concatenate([own[sequence.trained] for own, sequence in zip(slots, sequences, strict=True)])
        return states.index_select(0, to_device(pooled, self.device)).float().unflatten(0, (len(slots), -1)).mean(1)

    def _pass(
        self, sequences: list[Sequence], read: list[NDArray[np.bool_]] | None, headless: bool
    ) -> tuple[list[NDArray[np.int64]], Tensor]:
        """Where each sequence's tokens are among the last hidden states or the logits. Only those `read` need be."""
        if "flatten" not in self.speed_ups:
            with self.padded(sequences) as (slots, inputs):
                return slots, self._states(inputs, headless)
        forest = build_forest([sequence.ids for sequence in sequences], "share_prefixes" in self.speed_ups)
        scene = self.scene(
            [Part(s.ids, s.images, own) for s, own in zip(sequences, forest.slots, strict=True)], (1, len(forest.ids))
        )
        rows = forest.ids.clip(0), forest.positions
        ids, positions = (to_device(row[None], self.device, torch.long) for row in rows)
        row = Row(forest.segments, positions[0], uses_fla=FLA in self.speed_ups)
        attending = attention.attending(forest, self.device, self._attention_kernel, scene.ahead if scene else None)
        with self.showing(scene), attending, running_on(row):
            # With a mask given, transformers does not search the positions for packed sequences.
            inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
            if "fused_layer" not in self.speed_ups or read is None:
                return forest.slots, self._states(inputs, headless)
            kept, slots = forest.narrowed(read)
            return slots, self._states(inputs | {"read_slots": to_device(kept, self.device)}, headless)

    @property
    def _attention_kernel(self) -> attention.Kernel:
        if self._eager:
            return "eager"
        blocks: attention.Kernel = "onednn_blocks" if "onednn" in self.speed_ups else "blocks"
        usual = blocks if self.hardware.has_block_attention else "sdpa"
        return next((kernel for kernel in reversed(attention.VARLEN) if kernel in self.speed_ups), usual)

    def scene(self, parts: list[Part], shape: tuple[int, ...]) -> Scene | None:
        """Of a pass whose ids have this shape. None if its sequences are all text."""
        if not any(part.images or (self.tower and part.ids.min() < 0) for part in parts):
            return None
        require(self.tower, "This model is loaded without a vision tower, so it cannot be shown images.")
        return Scene(parts, shape, FAMILIES[self.language_model.config.model_type])

    def showing(self, scene: Scene | None) -> AbstractContextManager[None]:
        """Inside, the model sees the images, whichever tokens it is given in their places."""
        return scene.shown_to(self.decoder, self.tower, self.device) if scene and self.tower else nullcontext()

    @contextmanager
    def padded(self, sequences: list[Sequence]) -> Iterator[tuple[list[Any], dict[str, Tensor]]]:
        """Each sequence's slots, and the plain model's inputs."""
        width = max(len(sequence.ids) for sequence in sequences)
        ids = np.full((len(sequences), width), self.vocabulary.pad_id)
        mask, slots = np.zeros_like(ids), []
        for row, sequence in enumerate(sequences):
            start = row * width + (width - len(sequence.ids) if self.vocabulary.padding_side == "left" else 0)
            slots.append(np.arange(start, start + len(sequence.ids)))
            ids.flat[slots[-1]], mask.flat[slots[-1]] = sequence.ids, 1
        inputs = {"input_ids": ids.clip(0), "attention_mask": mask}
        if scene := self.scene(
            [Part(s.ids, s.images, own) for s, own in zip(sequences, slots, strict=True)], ids.shape
        ):
            scene.take_positions_from(self.language_model, mask)
            inputs |= scene.token_types
        if self.vocabulary.padding_side == "left" and self._takes_positions:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clip(0)
        with self.showing(scene):
            yield slots, {name: to_device(array, self.device) for name, array in inputs.items()}

    def _states(self, inputs: dict[str, Tensor], headless: bool) -> Tensor:
        if headless:
            body = self.language_model.base_model if "token_type_ids" in inputs else self.decoder
            return body(**inputs, use_cache=False)[0].flatten(0, 1)
        return self.language_model(**inputs, use_cache=False).logits.flatten(0, 1)
