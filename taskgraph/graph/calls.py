"""Reading the function and the arguments of a call: which data it uses, and how. Nothing here adds to the graph."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.callables import is_lazy, makes_coroutine
from taskgraph.errors import GraphError
from taskgraph.graph import details, functions
from taskgraph.graph.arguments import (
    ATOMS,
    PLAIN,
    SCALARS,
    Descent,
    Operand,
    Original,
    data_in_keys,
    flatten,
    flatten_holder,
    has_references,
)
from taskgraph.graph.containers import holder_of
from taskgraph.graph.data import data_at
from taskgraph.graph.insertion import Call, check_writable, writes_what_it_reads
from taskgraph.graph.layout import Layout, Nest
from taskgraph.graph.libraries import for_operator
from taskgraph.graph.marks import DETAILS, At, DetailedMark, Mark
from taskgraph.graph.op import Op
from taskgraph.graph.options import AWAITED, Options
from taskgraph.graph.table import Borrowed, function_name
from taskgraph.graph.task import Owner, Task, index_in

_READ = Access.READ  # the only access that is false, which is quicker to ask than `writes`
_HOSTS = frozenset(
    {"asyncio", "cluster", "cluster:0", "cpu", "cpu:0", "process", "process:0"}
)  # they call any function


def parse_call(
    graph: Owner, fn: Any, args: Sequence[Any], kwargs: Any, options: Options, indexed: bool = False
) -> Call:
    """With `indexed`, the function takes the task's place in its group before `args`."""
    if not callable(fn):
        raise GraphError(f"a task's function must be callable, and a {type(fn).__name__} is not")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise GraphError("kwargs must be a dict whose keys are strings")

    operands: list[Operand] = []
    keywords: tuple[str, ...] = ()
    aliases: tuple[int | None, ...] = ()
    borrowed: Borrowed = ()
    if options.on is not None and _is_numpys(fn) and not indexed and not _HOSTS.issuperset(options.on):
        from taskgraph.steps.numpy_calls import as_operator

        if (found := as_operator(fn, args, kwargs or {})) is not None:
            (fn, args), kwargs = found, None
    if isinstance(fn, Op):
        if options.on == AWAITED:
            raise GraphError(f"the operator {fn.name!r} can't be awaited; on='asyncio' is for `async def` functions")
        nests, aliases = _flatten_for_op(graph, fn, fn.arrange(args, kwargs), operands)
    elif id(fn) in graph._table.plain or functions.is_plain(fn, graph):
        if kwargs:
            args, keywords = (*args, *kwargs.values()), tuple(kwargs)
        nests = []
        for arg in args:
            nests.append(flatten(arg, operands, graph))
    else:
        inner, inner_args, inner_kwargs = functions.unwrapped(fn, args, kwargs or {})
        if isinstance(inner, Op) and not indexed:  # as the operator itself, it may go to a device
            return parse_call(graph, inner, inner_args, inner_kwargs, options)
        if inner is not fn and not (indexed or vars(fn)) and functions.is_plain(inner, graph):
            passed = {id(arg) for arg in (*args, *(kwargs or {}).values())}
            fn, keywords = inner, tuple(inner_kwargs)
            nests = [
                flatten(arg, operands, graph, held=None if id(arg) in passed else Descent())
                for arg in (*inner_args, *inner_kwargs.values())
            ]
        else:
            fn, nests, keywords, borrowed = _flatten_layered(graph, fn, args, kwargs or {}, options, indexed, operands)

    indirect: tuple[Operand, ...] = ()
    has_details = False
    for value, access, keys in operands:
        if keys and type(keys[-1]) in DETAILS:
            has_details, keys = True, keys[:-1]
        if isinstance(value, Task):
            if value._graph is not graph:
                index_in(graph, value)  # raises
            if keys and not SCALARS.issuperset(map(type, keys)):
                indirect += tuple([(key, _READ, ()) for key in data_in_keys(keys)])
        elif access and not (type(value) is np.ndarray and value.flags.writeable):
            check_writable(value, f"task {function_name(fn)!r}")
        if access and options.retries and access.reads:
            raise GraphError("a task that updates or accumulates can't have retries: a second try would apply it twice")
    if has_details:
        operands = [details.checked(operand, options, isinstance(fn, Op)) for operand in operands]
    if indirect:
        operands += indirect
    layout = Layout(nests, keywords) if keywords or indirect or any(nests) else None
    if options.retries and writes_what_it_reads(_arrays(operands)):
        raise GraphError("a task that writes memory it also reads can't have retries: a second try would read that")
    return tuple.__new__(Call, (fn, operands, layout, options, aliases, borrowed))


def _arrays(operands: Sequence[Operand]) -> Iterator[tuple[NDArray[Any], Access]]:
    for value, access, keys in operands:
        if isinstance(value, np.ndarray):
            yield data_at(value, keys[0].key)[0] if keys and type(keys[0]) is At else value, access


def _is_numpys(fn: Any) -> bool:
    return type(fn) in functions.NUMPY_FUNCTIONS or (type(fn) is BuiltinFunctionType and type(fn.__self__) is np.ufunc)


def _flatten_for_op(
    graph: Owner, op: Op, arguments: Sequence[Any], operands: list[Operand]
) -> tuple[list[Nest | None], tuple[int | None, ...]]:
    """An operator's annotations are its marks."""
    nests: list[Nest | None] = []
    starts: list[int | None] = []
    for argument, access in zip(arguments, op.accesses):  # noqa: B905  (`arrange` made them equal, and strict is slow)
        # NumPy's functions leave another library's array to that library: xarray's sum skips NaN.
        is_array, detail = access is not None and op.plain is None, None
        if access is None or argument is None:
            access = _READ
        if isinstance(argument, Mark):
            if argument.access.writes != access.writes:
                use = "writes" if access.writes else "only reads"
                mark, name = argument.access.name.lower(), op.parameters[len(nests)].name
                raise GraphError(f"{op.name} {use} {name!r}, so it can't be marked {mark}; leave the mark off")
            if argument.access is Access.ACCUMULATE and access is Access.UPDATE:
                access = Access.ACCUMULATE
            if type(argument) is DetailedMark:
                detail = argument.detail
                if access is Access.WRITE:
                    name, keyword = op.parameters[len(nests)].name, "at" if type(detail) is At else "combine"
                    raise GraphError(f"{op.name} overwrites all of {name!r}; for {keyword}=, annotate it tg.InOut")
            argument = argument.target
        if is_array and type(argument) not in PLAIN and type(argument) is not Task:
            view = for_operator(argument, f"{op.name}: {op.parameters[len(nests)].name!r}")
            argument = argument if view is None else view
        if detail is not None:
            argument = DetailedMark(argument, access, detail)
        starts.append(None if arguments[len(nests)] is None else len(operands))
        nests.append(flatten(argument, operands, graph, access))
    aliases = tuple([starts[position] for position in op.value_positions])
    return nests, aliases if aliases.count(None) < len(aliases) else ()


def _flatten_layered(
    graph: Owner,
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    indexed: bool,
    operands: list[Operand],
) -> tuple[Any, list[Nest | None], tuple[str, ...], Borrowed]:
    """For a function that brings data of its own, wraps an operator, or has a result that uses its arguments.

    Returns the function to call, the arguments' layout, and the operands that the result goes on using.
    """
    lazy = is_lazy(fn)
    if lazy and makes_coroutine(fn):
        lazy = options.on != AWAITED
        graph._table.has_coroutines |= lazy
    wraps_operator = functions.operator_beneath(fn) is not None
    if wraps_operator:
        fn, args, kwargs = functions.with_operators_marks(fn, args, kwargs, indexed, bool(options.retries))
    nests = [flatten(arg, operands, graph) for arg in (*args, *kwargs.values())]
    keywords = tuple(kwargs)
    holder = holder_of(type(fn))
    if holder and (functions.binds_data(fn) if isinstance(fn, partial) else has_references(fn, graph)):
        nests.append(flatten_holder(fn, holder, operands, graph))
        fn, keywords = functions.Indirect(function_name(fn)), (*keywords, functions.Indirect.KEYWORD)
    data = [
        (at, access)
        for at, (value, access, _) in enumerate(operands)
        if type(value) not in ATOMS and type(value) is not Original
    ]
    if lazy:  # it writes a part at a time, so each consumer needs what was there
        return fn, nests, keywords, tuple((at, Access.UPDATE if access else _READ) for at, access in data)
    # An operator's value is what it wrote.
    return fn, nests, keywords, tuple((at, None) for at, access in data if access and wraps_operator)
