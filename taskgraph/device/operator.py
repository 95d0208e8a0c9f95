"""What an executor sees of an operator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from taskgraph.access import Access
from taskgraph.device.steps import Step


class Parameter(NamedTuple):
    name: str
    access: Access | None  # None: not an array


class Operator(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    def builtin(self) -> bool:
        """True for those in `tg.ops`. Executors bring their own kernels for these, and find them by name."""

    @property
    def reference(self) -> Callable[..., Any]:
        """The Python body. It takes every argument by position, outputs included."""

    @property
    def step(self) -> Step | None:
        """What generates its kernels, if it was written once. Its `tg.In` arguments may then be numbers too."""

    def implementations(self, kind: str) -> Sequence[Any]:
        """What users registered for a kind of device, newest first. These win over an executor's own kernels."""
