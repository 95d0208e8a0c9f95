"""A shorter numba pipeline, for code that allocates nothing: the core, the planner and some kernels.

numba treats every function as a program of its own. It links in the function's callees, optimises the result twice and
makes machine code, and then does all that again for each caller. The core has over a hundred small functions, nested
ten deep, so most of that work is thrown away. Here a callee stays LLVM IR. Only an entry point, which Python calls, is
linked, optimised and assembled, once.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

from llvmlite import binding
from numba.core import config, typed_passes, types, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager
from numba.core.registry import CPUDispatcher

OPTIONS: dict[str, Any] = {"nopython": True, "_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}

# numba's other passes are for closures, `with` blocks, array expressions and inlining, which this code doesn't use.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.DeadBranchPrune,  # so what only a free-threaded build calls isn't compiled for an ordinary one
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _CalleeLibrary(_Library):
    """Holds one function's IR, and a list of the libraries that the function calls."""

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """The function and all that it reaches. Each callee is linked once, however many paths lead to it."""
        if self._shared_module is None:
            module, callees, others = self._final_module.clone(), [self], []
            for caller in callees:
                for library in caller._linking_libraries:
                    if not isinstance(library, _CalleeLibrary):
                        others.append(library)
                    elif library not in callees:
                        callees.append(library)
                        module.link_in(library._final_module, preserve=True)
            for library in dict.fromkeys(others):  # last, since LLVM takes from these only what is already called
                module.link_in(library._get_module_for_linking(), preserve=True)
            for function in module.functions:
                if not function.is_declaration and function.linkage == binding.Linkage.external:
                    function.linkage = "linkonce_odr"  # a caller may get it twice, or inline it and drop it
            self._shared_module: Any = module
        return self._shared_module

    @property
    def codegen(self) -> Any:
        """After `finalize`, numba would store a pointer in the machine code, of which there is none."""
        return SimpleNamespace(set_env=lambda name, environment: None) if self._finalized else self._codegen


class _EntryLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """Leaves out numba's first round of optimisation, which prepares for pruning reference counts."""
        options = binding.create_pipeline_tuning_options(speed_level=int(config.OPT))
        options.loop_vectorization, options.slp_vectorization = config.LOOP_VECTORIZE, config.SLP_VECTORIZE
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _MemoisedTyping:
    """Wraps numba's typing context, which tries dozens of templates for each `+` in each round of inference."""

    _signatures: ClassVar[dict[Any, Any]] = {}

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        # Operators only. Typing `max`, say, also selects its code, which may be some other caller's `fastmath` build.
        if kws or type(function) is not types.Function or getattr(function.key[0], "__module__", "") != "_operator":
            return self._context.resolve_function_type(function, args, kws)
        key = function, *args
        if (signature := self._signatures.get(key)) is None:
            signature = self._signatures[key] = self._context.resolve_function_type(function, args, kws)
        return signature


class _Compiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, *rest: Any) -> None:
        super().__init__(_MemoisedTyping(typing), *rest)

    def define_pipelines(self) -> list[Any]:
        manager = PassManager("taskgraph")
        for each in _PASSES:
            if each is not untyped_passes.GenericRewrites or not self.state.flags.no_rewrites:
                manager.add_pass(each)
        manager.finalize()
        return [manager]


class _CalleeCompiler(_Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _CalleeLibrary(target.codegen(), "taskgraph"), *rest)


class EntryCompiler(_Compiler):
    """For a function that Python calls."""

    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        library = _EntryLibrary(target.codegen(), "taskgraph")
        library.enable_object_caching()
        super().__init__(typing, target, library, *rest)


class Callee(CPUDispatcher):  # type: ignore[misc]
    """A function that only compiled code calls. numba would compile it again for each constant that it is passed."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        # Left unset, `forceinline` is taken from whichever caller is compiled first.
        options = OPTIONS | {"no_cpython_wrapper": True, "forceinline": False} | options
        super().__init__(function, targetoptions=options, pipeline_class=_CalleeCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)
