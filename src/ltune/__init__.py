"""Fine-tune quantized causal language models with LoRA, on Lightning."""

__version__ = "0.1.0"
