"""`capture`: the outputs of a model's layers, as a result of the function that calls them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax

from statevar._util.attributes import attributes, class_attribute
from statevar._util.settings_key import is_bound_method
from statevar._util.trees import PyTree, Structure, flatten
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.convert import Placeholder
from statevar.cells.frames import current_trace
from statevar.cells.watch_state import WatchState, next_serial
from statevar.engine.recordings import Recording
from statevar.errors import TraceError
from statevar.graph.callables import HasRecipe
from statevar.graph.filters import Filter, check_filters
from statevar.graph.flax_filters import is_random_stream
from statevar.graph.paths import Graph, Target, join
from statevar.models.interception import Interceptor, LayerCall, Run, known_as
from statevar.models.selecting import layer_test, module_tests, selects
from statevar.state.arraylike import values_in
from statevar.state.module import Module
from statevar.transforms.wrapper import api_boundary, require_callable

P = ParamSpec("P")
R = TypeVar("R")

Edit = Callable[[str, Any], Any]


def capture(
    fn: Callable[P, R], target: Target, *filters: Filter, edit: Edit | None = None
) -> Callable[P, tuple[R, dict[str, list[Any]]]]:
    """Turn `fn` into `g(*args) -> (output, {path: [the layer's output at each call]})`.

    It has the selected layers that were called, and whatever Flax layers `sow`. Of a module with no
    `__call__`, the public methods count as calls.

    In a `scan` each step is a call, and under a `vmap` inside `fn` the batch is the first axis. A
    copy that `fn` makes by `map_values` counts as the model. What is sown stands under `path.name`.
    `fn` is traced anew at each call, so put `sv.jit` around the result. Other threads are not
    affected.

    Args:
        fn: A function that runs the model, or the model itself.
        target: The model, from which paths start.
        *filters: As in `modules`. They also select among the layers inside a Linen module.
        edit: `edit(path, output)` gives what a selected layer is to return in place of `output`,
            or None to leave that. What it gives is also what is captured.

    Returns:
        The function `g`.

    Raises:
        TraceError: When `g` is called, if a selected layer runs in a branch, a `while_loop`, a
            `shard_map`, or a transform of JAX's or Flax's own. Capture inside that, or select the
            layer around it.

    Examples:
        >>> from flax import nnx
        >>> model = sv.from_nnx(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jnp.sum))
        >>> silenced = sv.capture(model, model, nnx.Linear, edit=lambda path, y: 0 * y)
        >>> total, seen = silenced(jnp.ones(2))
        >>> print(total, [y.shape for y in seen["layers.0"]])
        0.0 [(3,)]
    """
    require_callable(fn, "capture")
    check_filters(filters)
    if edit is not None and not callable(edit):
        raise TypeError(f"edit must be a function of (path, output), but got {edit!r:.60}.")

    @api_boundary
    @functools.wraps(fn, updated=())
    def capturing(*args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, list[Any]]]:
        graph = Graph(target)
        collector = _Collector(graph, filters, edit)
        with collector.intercepting(graph.modules.values()):
            output = _bound_anew(fn)(*args, **kwargs)
        return output, collector.finish()

    return capturing


def _bound_anew(fn: Any) -> Any:
    """A method that was taken from a module earlier would go past the interception."""
    if is_bound_method(fn) and isinstance(fn.__self__, Module):
        name = getattr(fn, "__name__", "")
        if class_attribute(type(fn.__self__), name) is fn.__func__:
            return getattr(fn.__self__, name)
    return fn


class _Output(NamedTuple):
    """One run of a layer's Python code. In a loop it stands for a call at each step."""

    path: str
    made: int
    structure: Structure
    #: With a `Recording` for each array that has to pass out of a transform.
    leaves: list[Any]

    def calls(self) -> Iterator[tuple[tuple[int, ...], str, PyTree]]:
        recordings = [leaf for leaf in self.leaves if isinstance(leaf, Recording)]
        if not recordings:
            yield (self.made,), self.path, self.structure.unflatten(self.leaves)
            return
        arrays = {recording: access.read_held(recording) for recording in recordings}
        if any(isinstance(array, Placeholder) for array in arrays.values()):
            return  # that trace was thrown away, as by `eval_shape`
        for when, index in recordings[0].calls():
            leaves = [arrays[x][index] if isinstance(x, Recording) else x for x in self.leaves]
            yield when, self.path, self.structure.unflatten(leaves)


class _Collector(Interceptor):
    takes_sown = True

    def __init__(self, graph: Graph, filters: Sequence[Filter], edit: Edit | None) -> None:
        self._filters, self._edit = filters, edit
        self._modules, self._has_selected = graph.modules, False
        self._linen_paths: set[str] = set()
        self._paths = {id(module): path for path, module in graph.modules.items()}
        self._tests = module_tests(graph)
        self._running: list[LayerCall] = []
        self._outputs: list[_Output] = []
        self._birth = WatchState()

    def on_call(self, call: LayerCall, run: Run) -> PyTree:
        path = self._path(call.module, call.path)
        if path is None or not self._is_a_call(call):
            return run()
        if call.path:
            self._linen_paths.add(path)
        self._running.append(call)
        try:
            output = run()
        finally:
            self._running.pop()
        is_result = call.method == "__call__" or not isinstance(output, Module | None)
        test = functools.partial(layer_test, call.linen_layer, [path])
        if is_result and selects(self._filters, test if call.path else self._tests[path]):
            edited = None if self._edit is None else self._edit(path, output)
            output = output if edited is None else edited
            self._has_selected = True
            self._keep(path, output)
        return output

    def _is_a_call(self, call: LayerCall) -> bool:
        """A helper method is not, and neither is the `__call__` of a base class."""
        if is_random_stream(call.module) or (call.method != "__call__" and callable(call.module)):
            return False
        outer = self._running[-1] if self._running else None
        if outer is None or outer.module is not call.module or outer.path != call.path:
            return True
        return call.method == "__call__" and call.owner is outer.owner and not call.path

    def on_sown(self, module: Module, path: str, value: PyTree) -> None:
        whole_path = self._path(module, path)
        of_layer = self._tests.get((whole_path or "").rpartition(".")[0])
        # What cannot be passed out is an error only for a layer that was asked for.
        is_asked_for = of_layer is not None and selects(self._filters, of_layer)
        if whole_path is not None and (is_asked_for or not self.is_under_plain_jax()):
            self._keep(whole_path, value)

    def _path(self, module: Module, below: str) -> str | None:
        key = known_as(module, self._paths)
        if key is None:
            return None
        return join(self._paths[key], below) if below else self._paths[key]

    def _keep(self, path: str, output: PyTree) -> None:
        leaves, structure = flatten(values_in(output))
        if current_trace() is not self._started_in[1]:
            leaves = [self._recorded(path, x) if isinstance(x, jax.Array) else x for x in leaves]
        self._outputs.append(_Output(path, next_serial(), structure, leaves))

    def _recorded(self, path: str, array: jax.Array) -> Recording:
        recording = Recording(path, array, self._birth)
        try:
            access.write_all([recording], [array], check=False)
        except TraceError:
            raise TraceError(
                f"Cannot capture {recording}, which is computed in a shard_map, or under a "
                "transform of JAX's or Flax's own, such as jax.jit, nnx.scan or nn.remat. Use "
                "sv.capture inside that, or select only layers outside it."
            ) from None
        return recording

    def finish(self) -> dict[str, list[PyTree]]:
        self._warn_of_missed_calls()
        calls = [call for output in self._outputs for call in output.calls()]
        found: dict[str, list[PyTree]] = {}
        for _, path, output in sorted(calls, key=lambda call: call[0]):
            found.setdefault(path, []).append(output)
        return found

    def _warn_of_missed_calls(self) -> None:
        if not self._has_selected and (self._edit or (self._filters and not self._outputs)):
            paths = [*self._modules, *self._linen_paths]
            warn(
                "No layer that sv.capture selects was called, so nothing was captured or edited. "
                f"A glob must match a whole path, such as {paths[-3:]}, and only __call__ counts "
                "for a layer that has one."
            )
        selected = {
            id(module): path
            for path, module in self._modules.items()
            if selects(self._filters, self._tests[path])
        }
        for module in self._modules.values():
            for name, value in attributes(module).items():
                while isinstance(value, HasRecipe):
                    value = value.recipe.fn
                is_call = is_bound_method(value) and value.__name__ == "__call__"
                if is_call and id(value.__self__) in selected:
                    warn(
                        f"sv.capture cannot see calls of {selected[id(value.__self__)]!r} through "
                        f"{type(module).__name__}.{name}. Hold the layer there, not its __call__."
                    )
