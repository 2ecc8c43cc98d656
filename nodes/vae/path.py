"""Chooses between the planned path and the fallback."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ...xpu.device import errors
from ...xpu.vae import recognise
from ...xpu.vae.recognise import Description, Unplanned
from . import fallback, host, inputs, planned
from .memory import TooLarge
from .task import Result, Task


class Path:
    """Planned while there is a `description`; otherwise `reason` says why not."""

    def __init__(self, task: Task, own_method: Callable[..., Tensor] | None) -> None:
        self.task, self.method = task, own_method or host.STOCK[task.direction]
        self.description: Description | None = None
        self.family, self.reason = type(task.vae.first_stage_model).__name__, ""
        try:
            if own_method or task.options:
                raise Unplanned("other code has replaced its method" if own_method else "it was given options")
            if change := host.patched(task.vae, task.direction):
                raise Unplanned(change)
            self.description = recognise.describe(task.vae.first_stage_model, task.direction)
            self.family = self.description.family.NAME
        except Unplanned as why:
            self.fall_back(str(why))

    def fall_back(self, reason: str) -> None:
        self.description, self.reason = None, reason

    def attempt(self) -> Result:
        task = self.task
        misfit = task.direction == "decode" and not inputs.fits(task.vae, task.given)
        if self.description is not None:
            if misfit:
                raise inputs.mismatch(task.vae, task.given)
            try:
                return planned.attempt(task, self.description)
            except Unplanned as why:
                self.fall_back(str(why))
        try:
            return fallback.attempt(task, self.method)
        except (RuntimeError, IndexError, ValueError) as error:  # some take more than they state, so a failure tells
            if not misfit or isinstance(error, TooLarge) or errors.is_from_device(error):
                raise
            raise inputs.mismatch(task.vae, task.given) from error
