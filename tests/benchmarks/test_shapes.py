import pytest

from benchmarks.workloads import shapes


@pytest.mark.parametrize(
    ("shape", "size", "tasks", "edges"),
    [
        (shapes.chain, 4, 4, "01 12 23"),
        (shapes.independent, 4, 4, ""),
        (shapes.tree, 8, 7, "04 14 25 35 46 56"),
        (shapes.tree, 6, 5, "03 13 34 24"),
        # 0 1 2
        # 3 4 5
        # 6 7 8
        (shapes.wavefront, 9, 9, "01 12 03 14 34 25 45 36 47 67 58 78"),
        (shapes.stencil, 9, 9, "03 13 04 14 24 15 25 36 46 37 47 57 48 58"),
    ],
)
def test_each_shape_has_the_edges_its_name_promises(shape, size, tasks, edges):
    found = shapes.edges_of(shape, size)
    assert found.tasks == tasks
    assert [f"{before}{after}" for before, after in zip(found.before, found.after, strict=True)] == edges.split()
