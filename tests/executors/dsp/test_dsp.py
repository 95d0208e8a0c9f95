import numpy as np
from numpy.testing import assert_array_equal

import taskgraph as tg


def test_a_runtime_starts_it_by_kind_and_its_spans_follow_the_model():
    x = np.linspace(-1, 1, 1 << 20, dtype=np.float32)
    g = tg.Graph()
    y = g.add(tg.ops.relu, x, on="dsp")
    with tg.Runtime(trace=True) as rt:
        run = rt.run(g)
    assert_array_equal(run[y], np.maximum(x, 0))
    spans = {span.kind: span for span in run.trace.spans}
    assert {(span.device, span.simulated) for span in spans.values()} == {("dsp:0", True)}
    assert spans["h2d"].end_ns - spans["h2d"].start_ns >= x.nbytes / 800e6 * 1e9
    assert spans["compute"].end_ns - spans["compute"].start_ns >= 2 * x.nbytes / 12.8e9 * 1e9
