"""A subclass overrides hooks as it would a plain LightningModule's. What could not work that way is refused."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from lightning import LightningModule

from ltune.errors import require

Hook = TypeVar("Hook", bound=Callable[..., None])
_NEVER_CALLED = {
    "optimizer_step": "on_before_optimizer_step",
    "configure_gradient_clipping": "on_before_optimizer_step",
    "optimizer_zero_grad": "on_train_batch_end",
    "on_before_zero_grad": "on_train_batch_end",
}
"""Lightning skips these under manual optimization. Each has the hook that does its job."""


def _around(own: Callable[..., None], is_first: bool, override: Callable[..., None] | None = None) -> Any:
    @wraps(override or own)
    def hook(self: object, *args: Any, **kwargs: Any) -> None:
        is_outermost = getattr(type(self), own.__name__) is hook  # rather than reached through `super()`
        if is_outermost and is_first:
            own(self, *args, **kwargs)
        if override:
            override(self, *args, **kwargs)
        if is_outermost and not is_first:
            own(self, *args, **kwargs)

    hook.kept = own, is_first  # type: ignore[attr-defined]
    return hook


def before_overrides(own: Hook) -> Hook:
    return cast(Hook, _around(own, is_first=True))


def after_overrides(own: Hook) -> Hook:
    return cast(Hook, _around(own, is_first=False))


def _needing_super(name: str, override: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(override)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._steps_run
        result = override(self, *args, **kwargs)
        require(
            self._steps_run > before,
            f"module: {override.__qualname__} must call super().{name} for every batch. "
            "To change the loss, write an objective.",
            "module",
        )
        return result

    return step


def refuse_uncalled_hooks(cls: type[LightningModule]) -> None:
    for name, instead in _NEVER_CALLED.items():
        require(
            getattr(cls, name) is getattr(LightningModule, name),
            f"module: Lightning never calls {cls.__name__}.{name} under manual optimization. Use {instead}.",
            "module",
        )


def keep_hooks(base: type, subclass: type) -> None:
    """Have each marked hook of `base` run once, whatever `subclass` puts in its place."""
    for name, hook in vars(base).items():
        if hasattr(hook, "kept") and (override := getattr(subclass, name)) is not hook:
            setattr(subclass, name, _around(*hook.kept, override))  # type: ignore[call-arg]
    for name in ("training_step", "validation_step"):
        if (override := getattr(subclass, name)) is not getattr(base, name):
            setattr(subclass, name, _needing_super(name, override))
