"""Call preparation: decides once, for a plan, how the workers call each task and which queue it goes to.

    program         `Program`, which owns the arrays that the core reads while it runs the plan
    compiled_calls  picks the `@njit` tasks that a worker can call with no Python in between
    wrappers        wraps the other functions whose arguments need assembling, or that should release the GIL

A `Program` is cached with its plan, and shared by that plan's runs. A task option that needs the runtime's help on each
call is marked `MANAGED` in `Program._apply_options`.
"""
