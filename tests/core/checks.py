"""A check is a scenario and how far to search it. A seeded bug must fail the very check that the real source passes."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.core.scheduler import Failure, exhaust, replay, sample
from tests.core.source import Core


@dataclass
class Check:
    scenario: Callable
    preemptions: int | None = None  # None: random schedules only
    freezes: int = 0
    samples: int = 0
    buffered: bool = False  # whether threads have store buffers
    build: str = "gil"  # of CPython; see `Core`

    def search(self, core):
        """Returns how many schedules it tried."""
        scenario = core.bind(self.scenario, self.buffered)
        if (schedule := os.environ.get("EXPLORE_SCHEDULE")) is not None:
            return replay(scenario, schedule)
        deeper = int(os.environ.get("EXPLORE_DEEPER", "0"))
        count = 0 if self.preemptions is None else exhaust(scenario, self.preemptions + deeper, self.freezes)
        return count + sample(scenario, self.samples * 20**deeper)

    def holds(self):
        print(self.search(Core(build=self.build)), "schedules")

    def catches(self, module, old, new, symptom):
        core = Core((module, old, new), self.build)
        with pytest.raises(Failure) as caught:
            self.search(core)
        assert re.search(symptom, str(caught.value.cause)), caught.value


def each_check(namespace):
    checks = {name: value for name, value in namespace.items() if isinstance(value, Check)}
    return pytest.mark.parametrize("case", checks.values(), ids=list(checks))


def each_bug(**bugs):
    """Each is (the check, the module, its text, what replaces that, a pattern for the symptom)."""
    return pytest.mark.parametrize(("case", "bug"), [(bug[0], bug[1:]) for bug in bugs.values()], ids=list(bugs))
