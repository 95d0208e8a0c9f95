"""Under Oclgrind, which is then the only device, the other tests' kernels run with every access checked."""

from pathlib import Path

from tests.executors.opencl.test_oclgrind import findings  # noqa: F401  (a fixture)

HERE = Path(__file__).parent


def test_generated_kernels_have_no_stray_access_race_or_uninitialised_value(findings, monkeypatch):  # noqa: F811
    monkeypatch.setenv("STEP_SEEDS", "0:8")
    files = [HERE / f"test_{name}.py" for name in ("fuse", "kernel", "random_steps")]
    chosen = "not (long_float32 or refus or one_text or looks_at or helpers or unusual)"
    assert findings("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen) == ""
