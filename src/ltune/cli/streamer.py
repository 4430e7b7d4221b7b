"""An answer, printed as it comes."""

from typing import Any

from transformers import TextStreamer

from ltune.display import printable
from ltune.run.loader import Run


class Streamer(TextStreamer):
    """With its tags, but without its stop token."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.encoder.tokenizer.library, skip_prompt=True)
        self._stop_ids = run.record.vocabulary.stop_ids

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or int(value) not in self._stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)
