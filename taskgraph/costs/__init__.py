"""What calls and copies have cost, and what they will cost at other sizes. `placement` and `simulation` both read this.

    model         `CostModel`: measured times by operator, device and size. One serves the whole process
    storage       that model's file, which carries it from one process to the next
    keys          the names that operators and devices have in the model
    history       for one plan: its own tasks' last times, and the shapes that its runs saw
    shapes        infers the size of each call from those shapes, before it runs
    compile_time  takes numba's compiling out of a measured time

`placement.learning` does the measuring. A better estimator goes in `CostModel.estimate`, and a new thing that a cost
depends on goes in `keys`.
"""
