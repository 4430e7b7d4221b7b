"""An answer, printed as it comes."""

from ltune.display import printable
from ltune.engine.reads import Token
from ltune.engine.text import Detokenizer
from ltune.loading.data import load_encoder
from ltune.run.run import Run


class Streamer:
    """With its tags, but without its stop token."""

    def __init__(self, run: Run) -> None:
        self._detokenizer = Detokenizer(load_encoder(run).tokenizer.decode)
        self._stop_ids = run.record.vocabulary.stop_ids

    def __call__(self, token: Token) -> None:
        if token.id not in self._stop_ids:
            print(printable(self._detokenizer.add(token.id)), end="", flush=True)

    def end(self) -> None:
        print(printable(self._detokenizer.rest()))
