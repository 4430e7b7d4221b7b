"""One answer that is wanted: it is drawn on the worker's thread, and its events reach the event loop."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ltune.engine.coroutines import Completion, Coroutine, Request, completing, forcing
from ltune.engine.reads import Token
from ltune.web.serving.models import Model
from ltune.web.serving.protocol import Refusal

Event = list[Token] | Token | Completion | Refusal
"""The prompt's own tokens after the first, if they are to be scored. Then each token, and how it ended."""


@dataclass(eq=False)
class Choice:
    model: Model
    request: Request
    scores_prompt: bool
    loop: asyncio.AbstractEventLoop
    events: asyncio.Queue[tuple["Choice", Event]]
    """The choices of one HTTP request share it."""
    is_over: bool = False
    """Whether it has ended, failed or been cancelled."""

    def coroutine(self) -> Coroutine[None]:
        prompt = self.request.prompt
        if self.scores_prompt:
            forced = yield from forcing(prompt, np.arange(1, len(prompt)), self.request.top_log_probs)
            self._tell(list(forced.values()))
        self.end((yield from completing(self.model.network, replace(self.request, on_token=self._tell))))

    def _tell(self, event: Event) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the server has shut down
            self.loop.call_soon_threadsafe(self.events.put_nowait, (self, event))

    def end(self, event: Completion | Refusal) -> None:
        if not self.is_over:
            self.is_over = True
            self._tell(event)
