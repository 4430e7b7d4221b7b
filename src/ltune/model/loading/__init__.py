"""From a model's files to weights on devices: quantized, adapted and sharded."""
