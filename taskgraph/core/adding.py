"""`Graph.add` as a built-in method, for the calls that need no thought.

In Python, recording a call takes three times as long as running its task: the method's own frame, the caller's frame
for error messages, and a dozen bytecodes for each argument. But most calls are *plain*. They have no keywords, the
function brings no data of its own, and each argument is a Task of the same graph, an array with a simple mark, or a
constant with nothing inside it to look for. `_add` records a plain call just as `graph.insertion` would, and passes any
other to the method that is written in Python.

The code holds the GIL throughout. It reads the slots of a few classes where CPython keeps them: after the object's
header, in alphabetical order. `built_in_add` checks that first.
"""

import ctypes
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from numpy import ndarray

from taskgraph.callables import DEFERRING
from taskgraph.core import cpython
from taskgraph.core.cpython import NULL, Object, fields_of, items_of, type_of
from taskgraph.core.foreign import c_address
from taskgraph.core.jit import c_callback, compiled, inlined
from taskgraph.core.pointers import view
from taskgraph.core.structs import Array, Int32, Struct
from taskgraph.core.system import abort_for_memory

_WRITEABLE, _WARNS_ON_WRITE = 1 << 10, 1 << 31  # NumPy's flags
_METH_KEYWORDS, _METH_FASTCALL = 0x02, 0x80
_FUNCTION_DICT_OFFSET = FunctionType.__dictoffset__


class Known(Struct):
    """The Python objects that the code compares with, or calls."""

    task_type: Object
    mark_type: Object
    operator_type: Object
    read: Object  # the `Access`
    scalar_types: Object  # a set
    opaque_types: Object  # a set: the types of constants that have nothing inside to look for
    simplified: Object  # takes the graph and a call; returns that call as a tuple with a plain function, or None
    python_add: Object
    array_type: Object
    slice_type: Object
    function_type: Object
    method_type: Object
    none: Object
    flags_name: Object
    plan_name: Object
    max_tasks: Object


class GraphSlots(Struct):
    _plan: Object
    _table: Object


class ColumnSlots(Struct):
    borrowed: Object
    caller_code: Object
    caller_offset: Object
    constants: Object
    extra_tasks: Object
    functions: Object
    marks: Object
    operand_bounds: Object
    operands: Object
    plain: Object


class TaskSlots(Struct):
    _graph: Object
    _index: Object


class MarkSlots(Struct):
    access: Object
    target: Object


class _Slice(Struct):
    start: Object
    stop: Object
    step: Object


class _Ndarray(Struct):
    data: int
    ndim: Int32
    shape: int
    strides: int
    base: Object
    dtype: Object
    flags: Int32


class _Word(Struct):
    value: Object


class _MethodDef(Struct):
    name: int
    function: int
    flags: Int32
    doc: int


_known = Known.C()
_address_of_known = c_address("known_to_add", ctypes.addressof(_known))


# Whether a call is plain.


@inlined
def _is_plain_function(known: Known, columns: ColumnSlots, function: Object) -> bool:
    """Answers for the kinds that programs make anew for each task, and for any that the table has met before."""
    if type_of(function) == known.method_type and type_of(cpython.method_self(function)) != known.operator_type:
        function = cpython.method_function(function)
    if type_of(function) == known.function_type and view(_Word, function + _FUNCTION_DICT_OFFSET).value == NULL:
        flags = cpython.get_attribute(cpython.function_code(function), known.flags_name)
        is_plain = flags != NULL and cpython.as_int(flags) & DEFERRING == 0
        cpython.decref(flags)
        return is_plain
    key = cpython.new_int(function)
    is_plain = key != NULL and cpython.dict_contains(columns.plain, key) > 0
    cpython.decref(key)
    return is_plain


@compiled
def _has_type_in(types: Object, value: Object) -> bool:
    found = cpython.set_contains(types, type_of(value))
    if found < 0:  # a class that can't be hashed
        cpython.clear_exception()
    return found > 0


@inlined
def _is_plain_argument(known: Known, graph: Object, argument: Object) -> bool:
    kind = type_of(argument)
    if kind == known.task_type:
        return view(TaskSlots, fields_of(argument))._graph == graph
    if kind == known.mark_type:
        target = view(MarkSlots, fields_of(argument)).target
        if target == NULL or type_of(target) != known.array_type:
            return False
        return view(_Ndarray, fields_of(target)).flags & (_WRITEABLE | _WARNS_ON_WRITE) == _WRITEABLE
    if kind == known.slice_type:  # its bounds could be Tasks
        bounds, scalars = view(_Slice, fields_of(argument)), known.scalar_types
        has_plain_ends = _has_type_in(scalars, bounds.start) and _has_type_in(scalars, bounds.stop)
        return has_plain_ends and _has_type_in(scalars, bounds.step)
    return _has_type_in(known.opaque_types, argument)


# Recording it.


@inlined
def _task_count(columns: ColumnSlots) -> int:
    return cpython.list_size(columns.functions) + cpython.as_int(columns.extra_tasks)


@inlined
def _append(column: Object, value: Object) -> None:
    """Half a call would corrupt the table, so running out of memory ends the process, as it does for a queue."""
    if value == NULL or cpython.list_append(column, value) != 0:
        abort_for_memory()


@compiled
def _append_int(column: Object, value: int) -> None:
    number = cpython.new_int(value)
    _append(column, number)
    cpython.decref(number)


@inlined
def _append_operand(known: Known, columns: ColumnSlots, argument: Object) -> None:
    if type_of(argument) == known.task_type:
        _append(columns.operands, view(TaskSlots, fields_of(argument))._index)
        return
    if type_of(argument) == known.mark_type:
        mark = view(MarkSlots, fields_of(argument))
        argument = mark.target
        if mark.access != known.read:
            position = cpython.new_int(cpython.list_size(columns.operands))
            if position == NULL or cpython.set_dict_item(columns.marks, position, mark.access) != 0:
                abort_for_memory()
            cpython.decref(position)
    _append(columns.constants, argument)
    _append_int(columns.operands, -cpython.list_size(columns.constants))


@compiled
def _record(known: Known, graph: Object, call: Array[Object], count: int) -> Object:
    """`call` is a plain function and its arguments. Returns the new Task, or NULL if an argument isn't plain."""
    for position in range(1, count):
        if not _is_plain_argument(known, graph, call[position]):
            return NULL
    frame = cpython.current_frame()  # this and the Task come first: either may start the collector, which runs any code
    task = NULL if frame == NULL else cpython.new_instance(known.task_type, 0)
    if task == NULL:
        cpython.clear_exception()
        return NULL
    slots, handle = view(GraphSlots, fields_of(graph)), view(TaskSlots, fields_of(task))
    columns = view(ColumnSlots, fields_of(slots._table))
    cpython.incref(graph)
    handle._graph = graph
    handle._index = cpython.new_int(_task_count(columns))
    for position in range(1, count):
        _append_operand(known, columns, call[position])
    code = cpython.frame_code(frame)
    _append(columns.caller_code, code)
    cpython.decref(code)
    _append_int(columns.caller_offset, cpython.frame_offset(frame))
    _append(columns.functions, call[0])
    _append_int(columns.operand_bounds, cpython.list_size(columns.operands))
    if slots._plan != known.none:
        cpython.set_attribute(graph, known.plan_name, known.none)
    return task


@compiled
def _call_as_method(function: Object, graph: Object, call: Array[Object], count: int, keywords: Object) -> Object:
    method = cpython.new_method(function, graph)
    result = NULL if method == NULL else cpython.call(method, call, count, keywords)
    cpython.decref(method)
    return result


@inlined
def _may_record(known: Known, graph: GraphSlots) -> bool:
    """Once a graph has a generator, any Task may stand for that generator's arguments too. A full graph must raise."""
    if graph._table == NULL:
        return False
    columns = view(ColumnSlots, fields_of(graph._table))
    return cpython.dict_size(columns.borrowed) == 0 and _task_count(columns) < cpython.as_int(known.max_tasks)


def _add(graph: Object, call: Array[Object], count: int, keywords: Object) -> Object:
    known, slots = view(Known, _address_of_known()), view(GraphSlots, fields_of(graph))
    task = NULL
    if keywords == NULL and count > 0 and _may_record(known, slots):
        if _is_plain_function(known, view(ColumnSlots, fields_of(slots._table)), call[0]):
            task = _record(known, graph, call, count)
        else:
            simple = _call_as_method(known.simplified, graph, call, count, NULL)
            if simple == NULL:
                return NULL
            if simple != known.none:
                task = _record(known, graph, items_of(simple), cpython.tuple_size(simple))
            cpython.decref(simple)
    return task if task != NULL else _call_as_method(known.python_add, graph, call, count, keywords)


def built_in_add(classes: dict[type[Struct], type], doc: str, **known: Any) -> Callable[..., Any] | None:
    """The method, or None if `classes` don't keep their slots where those structs say. Call once."""
    if not all(_is_laid_out_as(struct, kind) for struct, kind in classes.items()):
        return None
    known |= {"array_type": ndarray, "slice_type": slice, "function_type": FunctionType, "method_type": MethodType}
    known |= {"none": None, "flags_name": "co_flags", "plan_name": "_plan"}
    for field in Known.FIELDS:
        setattr(_known, field, id(known[field]))
    name, text = (ctypes.create_string_buffer(each.encode()) for each in ("add", doc))
    flags = _METH_FASTCALL | _METH_KEYWORDS
    definition = _MethodDef.C(ctypes.addressof(name), c_callback(_add), flags, ctypes.addressof(text))
    # Never freed: a finaliser may add a task as the interpreter exits, after this module's globals have been cleared.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((_known, known, name, text, definition)))
    new_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return new_method(("PyDescr_NewMethod", ctypes.pythonapi))(classes[GraphSlots], ctypes.addressof(definition))  # type: ignore[no-any-return]


def _is_laid_out_as(struct: type[Struct], kind: type) -> bool:
    probe: Any = object.__new__(kind)
    for name in struct.FIELDS:
        setattr(probe, name, name)
    slots = struct.C.from_address(id(probe) + object.__basicsize__)
    return all(getattr(slots, name) == id(name) for name in struct.FIELDS)
