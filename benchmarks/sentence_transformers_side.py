"""sentence-transformers' cached loss on a case of retrieval.py: its model, its adapter and its first rows.

python benchmarks/sentence_transformers_side.py CASE_FOLDER BATCH TEXTS_A_PASS...

It makes one update for each size of a pass, without a Trainer, and saves the first one's gradients.
"""

import json
import sys
import time
from pathlib import Path

import torch
import yaml
from peft import PeftModel
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from sentence_transformers.util import batch_to_device
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def main() -> None:
    case, (batch, *sizes) = Path(sys.argv[1]), map(int, sys.argv[2:])
    config = yaml.safe_load((case / "config.yaml").read_text())
    name, dtype = config["model"]["name_or_path"], getattr(torch, config["model"]["dtype"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=config["model"]["quantization"]["double_quant"],
    )
    base = AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bits, dtype=dtype, device_map=device)
    for layer in base.modules():  # on some CPUs, bitsandbytes would repack a weight into a form without gradients
        layer.support_avx512bf16_for_cpu = False
    adapted = PeftModel.from_pretrained(base, case / "adapter", is_trainable=True)
    body = Transformer(name, max_seq_length=config["data"]["cutoff_len"])
    body.model, tokenizer = base.model, body.tokenizer
    ids = tokenizer("\nKeywords:", add_special_tokens=False).input_ids
    suffix = {"id": "suffix", "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A suffix", special_tokens=[suffix])
    tokenizer.pad_token = tokenizer.eos_token
    model = SentenceTransformer(modules=[body, Pooling(base.config.hidden_size, "lasttoken")], device=device).train()
    weights = {key.replace(".default", ""): p for key, p in adapted.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), config["optimizer"]["lr"], fused=True)
    rows = [json.loads(line) for line in (case / "rows.jsonl").read_text().splitlines()][:batch]
    columns, trials = [model.preprocess([row[key] for row in rows]) for key in rows[0]], []
    for size in sizes:
        started, criterion = time.perf_counter(), CachedMultipleNegativesRankingLoss(model, 50, mini_batch_size=size)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = criterion([batch_to_device(dict(column), device) for column in columns], None)
        loss.backward()
        gradients = {key: weight.grad for key, weight in weights.items()}
        optimizer.step()
        optimizer.zero_grad()
        trials.append({"loss": loss.item(), "seconds": time.perf_counter() - started})
        if len(trials) == 1:
            save_file(gradients, case / "gradients.safetensors")
    print(json.dumps(trials))


if __name__ == "__main__":
    main()
