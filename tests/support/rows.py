"""Reading a source's rows, without a model."""

from ltune.config import Config, DataConfig, ModelConfig
from ltune.data.reading.reader import Reader
from ltune.data.shapes.detect import detect_shape


def reader(source, part="train", **options):
    config = Config(ModelConfig(""), DataConfig(source, **options))
    return Reader(config, config.data.sources("train")[0], part, detect_shape)


def values(source, part="train", **options):
    return [selected.row.value for selected in reader(source, part, **options).select()]
