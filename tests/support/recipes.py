"""Converting a recipe as a user would, and looking at what the result trains on."""

import json

import yaml

from ltune.config.schema import flatten


def convert(work, recipe, *flags):
    """The config under dotted keys. It is also left in converted.yaml."""
    text = work.ltune("convert", work.write("recipe.yaml", yaml.safe_dump(recipe)), *flags)
    work.write("converted.yaml", text)
    return flatten(yaml.safe_load(text))


def refusal(work, recipe, *flags):
    return work.refused("convert", work.write("recipe.yaml", yaml.safe_dump(recipe)), *flags)


def inspect(work, *flags):
    return json.loads(
        work.ltune("inspect", "--config", "converted.yaml", "--json", "--trainer.accelerator", "cpu", *flags)
    )


def samples(work, count=1):
    """The first rows of each source, without BOS and with their trained text in brackets."""
    rows = inspect(work, "--samples", count)["samples"]
    texts = ("".join(f"[{text}]" if trained else text for trained, text in row["spans"]) for row in rows)
    return [text.removeprefix("<s>") for text in texts]


def turn(role, text, is_trained=False):
    """As the tiny models' template writes it."""
    return f"<|im_start|>{role}\n" + (f"[{text}<|im_end|>]" if is_trained else f"{text}<|im_end|>\n")


def objective(config):
    return {key.removeprefix("objective."): value for key, value in config.items() if key.startswith("objective.")}
