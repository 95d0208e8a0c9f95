"""What the core must not take from Python's description of the machine."""

from llvmlite import binding

from tests.helpers import script


def test_instructions_are_chosen_for_the_process_and_not_for_the_host():
    """Windows on ARM tells an emulated x64 Python that the machine is ARM64. LLVM aborts on the other's instruction."""
    is_x86 = binding.get_process_triple().startswith("x86_64")
    source = f"""
        import platform
        import numba
        from taskgraph.core.atomics import _pause
        from taskgraph.core.system import _ticks

        platform.machine = lambda: {"ARM64" if is_x86 else "AMD64"!r}
        print(numba.njit(lambda: (_pause(), _ticks())[1])() != 0)
    """
    assert script(source) == f"{is_x86}\n"
