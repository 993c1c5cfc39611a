"""What the loop must know of Keras' callbacks, such as which must see every batch."""

from collections.abc import Iterable

from keras import callbacks as builtin

from tfsvi._compat import private_keras
from tfsvi._training.logs import HEAD_LOSS

_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


def minimize_losses(callbacks: builtin.CallbackList, heads: Iterable[str]) -> None:
    """Tells those that monitor one of the objective's terms that less is better.

    Keras knows that only of `loss` and of compiled metrics.
    """
    terms = {"data_loss", "kl", *(head + HEAD_LOSS for head in heads)}
    for each in callbacks.callbacks:
        is_term = str(getattr(each, "monitor", "")).removeprefix("val_") in terms
        if is_term and getattr(each, "mode", None) == "auto":
            each.mode = "min"


def monitors(callbacks: builtin.CallbackList) -> set[str]:
    return {each.monitor for each in callbacks.callbacks if hasattr(each, "monitor")}


def watch_batches(callbacks: builtin.CallbackList) -> bool:
    """Whether any of them does anything after a training batch."""
    return any(
        _overrides(each, _HOOKS["train"], [builtin.Callback]) for each in callbacks.callbacks
    )


def terminates_on_nan(callbacks: builtin.CallbackList) -> bool:
    return any(isinstance(each, builtin.TerminateOnNaN) for each in callbacks.callbacks)


def need_every_batch(callbacks: builtin.CallbackList, mode: str) -> bool:
    """Whether any has a hook for batches that must not be called only once for a whole block."""
    return any(_overrides(x, _HOOKS[mode], _harmless(x)) for x in callbacks.callbacks)


def _harmless(callback: builtin.Callback) -> list[type]:
    """The classes whose hooks for batches can miss some, given this callback's settings."""
    harmless = [builtin.Callback, builtin.ProgbarLogger, builtin.TerminateOnNaN]
    if getattr(callback, "save_freq", None) == "epoch":
        harmless += [builtin.ModelCheckpoint, builtin.BackupAndRestore]
    is_board = isinstance(callback, builtin.TensorBoard) and callback.update_freq == "epoch"
    if is_board and not private_keras.is_profiling(callback):
        harmless.append(builtin.TensorBoard)
    return harmless


def _overrides(callback: builtin.Callback, hooks: tuple[str, ...], classes: list[type]) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        not in [getattr(each, hook) for each in classes]
        for hook in hooks
    )
