"""The private functions and attributes of PyTorch, our patches, and the differences between its versions."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import reduce
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from graphcheck.base import patching
from graphcheck.base.errors import GraphcheckError


def _require(path: str) -> Any:
    try:
        return reduce(getattr, path.split(".")[1:], torch)
    except AttributeError:
        raise GraphcheckError(f"{path} is missing from this torch, and graphcheck needs it") from None


for _path in ("torch.Tensor._version", "torch.Tensor._base", "torch._C._FunctionBase._sequence_nr"):
    _require(_path)

# These are read for every op, where a Python function would cost too much.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")

without_torch_function = _require("torch._C.DisableTorchFunction")
with_torch_function = _require("torch._C._EnableTorchFunction")
without_torch_dispatch = _require("torch._C._DisableTorchDispatch")
without_dispatch_modes = _require("torch.utils._python_dispatch._disable_current_modes")
without_autograd = _require("torch._C._AutoDispatchBelowAutograd")
without_autocast = _require("torch._C._DisableAutocast")
transforms_active = _require("torch._C._are_functorch_transforms_active")
is_tracing = _require("torch._C._is_tracing")
get_tracer = _require("torch._C._get_tracing_state")
set_tracer = _require("torch._C._set_tracing_state")
has_storage = _require("torch._C._has_storage")
current_node = _require("torch._C._current_autograd_node")
next_sequence_number = _require("torch._C._autograd._get_sequence_nr")
push_hooks = _require("torch._C._autograd._push_saved_tensors_default_hooks")
pop_hooks = _require("torch._C._autograd._pop_saved_tensors_default_hooks")
push_mode = _require("torch._C._push_on_torch_function_stack")
pop_mode = _require("torch._C._pop_torch_function_stack")
modes_are_on = _require("torch._C._is_torch_function_mode_enabled")
_hooks_are_allowed = _require("torch._C._autograd._saved_tensors_hooks_is_enabled")
_count_modes = _require("torch._C._len_torch_function_stack")
_mode_at = _require("torch._C._get_function_stack_at")
_will_execute = _require("torch._C._will_engine_execute_node")
_eval_frame = _require("torch._C._dynamo.eval_frame")
set_frame_compiler = _require("torch._C._dynamo.eval_frame.set_eval_frame")
SavedTensor = _require("torch._C._autograd.SavedTensor")
_FunctionBase = _require("torch._C._FunctionBase")
set_deterministic = _require("torch._C._set_deterministic_algorithms")  # the public one imports the compiler
_register_builtin = _require("torch.jit._builtins._register_builtin")

# It takes our mode off the stack, calls it, and puts it back.
MODE_DISPATCHER = torch.overrides.handle_torch_function.__code__

MODULE_CALL = _require("torch.nn.Module._call_impl").__code__
# Patched for one step of each model, which is then tested. Global hooks would not be shown keyword arguments.
MODULE_CALLER = torch.nn.Module, MODULE_CALL.co_name

_BACKWARDS = inspect.unwrap(torch.autograd.backward).__code__, inspect.unwrap(torch.autograd.grad).__code__
_ENGINE = _require("torch.autograd.graph._engine_run_backward").__code__
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__

# Private functions that the function mode sees, by what they do.
GRAD_GETTER = "_grad.__get__"
GRAD_SETTER = "_grad.__set__"
GRAD_MODE_SETTER = "_set_grad_enabled"
COPY_EACH = "_foreach_copy_"
PROFILER_MARKS = ("_record_function_enter_new", "_record_function_exit")
OPERATORS_MODULE = "torch._ops"
FSDP_MODULES = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")

# Nodes that do nothing but raise.
ERROR_NODE = "torch::autograd::Error"
NOT_IMPLEMENTED_NODE = "torch::autograd::NotImplemented"

# For running CUDA scripts on the CPU.
parse_to = _require("torch._C._nn._parse_to")  # where `Module.to` begins
NativeGenerator = _require("torch._C.Generator")
jit_serialization = _require("torch.jit._serialization")
set_onednn_enabled = _require("torch._C._set_mkldnn_enabled")
DEVICE_CONTEXT_MODULE = "torch.utils._device"

# Up to 2.13 Function.apply is Python that ends in super().apply, which even an alias bound earlier reaches.
APPLY_CALLS_SUPER = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
_APPLIER = _require("torch.autograd.function._SingleLevelFunction") if APPLY_CALLS_SUPER else torch.autograd.Function

# In 2.3 `x[i] = y` goes past function modes. So does `x[i]`, but a patch of that would make tensors pass for sequences.
MODES_SEE_INDEXING = torch.__version__ >= "2.4"

_CLIPPING = torch.nn.utils.clip_grad
# From 2.6 `clip_grad_norm_` ends in a helper, which even a name that was imported earlier reaches.
CLIP_HAS_HELPER = hasattr(_CLIPPING, "_clip_grads_with_norm_")
CLIPS = ("_clip_grads_with_norm_" if CLIP_HAS_HELPER else "clip_grad_norm_", "clip_grad_value_")
_EXPORTED_CLIPS = (*CLIPS, "clip_grads_with_norm_")  # the helper's public name, which Accelerate calls
SCALER_METHODS = ("scale", "unscale_", "step", "update", "get_scale")

# The closed list of what is patched while recording: owner and attribute. Each is pinned by a test.
PATCHES: dict[str, tuple[Any, str]] = {
    # Every backward() and grad() passes through here; torch.autograd imports it by name.
    "engine": (torch.autograd, _require("torch.autograd._engine_run_backward").__name__),
    # It checks the outputs of a backward, and their gradients, before the engine is called.
    "first_gradients": (torch.autograd, _require("torch.autograd._make_grads").__name__),
    # Only the top pair of saved-tensor hooks runs, so ours must wrap the user's and checkpoint's.
    "enter_hooks": (torch.autograd.graph.saved_tensors_hooks, "__enter__"),
    "exit_hooks": (torch.autograd.graph.saved_tensors_hooks, "__exit__"),
    # A slot takes one pair of hooks, and ours is there first.
    "slot_hooks": (SavedTensor, "register_hooks"),
    # torch.func refuses to run under saved-tensor hooks.
    "disable_hooks": (torch._C._autograd, _require("torch._C._autograd._saved_tensors_hooks_disable").__name__),
    "enable_hooks": (torch._C._autograd, _require("torch._C._autograd._saved_tensors_hooks_enable").__name__),
    # No function mode sees a custom Function.
    "apply": (_APPLIER, "apply"),
    # Under hooks a saved input comes back as a bare tensor, without its class and attributes.
    "saved_tensors": (torch.autograd.function.BackwardCFunction, "saved_tensors"),
    # Transformer layers leave their fast path, and change their output, under any function mode.
    "has_torch_function": (torch.overrides, "has_torch_function"),
    # No function mode sees these three.
    "variable": (type(torch.autograd.Variable), "__call__"),
    "from_numpy": (torch, "from_numpy"),
    "as_subclass": (torch.Tensor, "as_subclass"),
    # It refuses tensors that have weak references.
    "swap_tensors": (torch.utils, "swap_tensors"),
    "new_module": (torch.nn.Module, "__init__"),
    "new_optimizer": (torch.optim.Optimizer, "__init__"),
    # Through the mode it would be two calls for each parameter.
    "zero_grad": (torch.optim.Optimizer, "zero_grad"),
    "new_ddp": (torch.nn.parallel.DistributedDataParallel, "__init__"),
    "ddp_forward": (
        torch.nn.parallel.DistributedDataParallel,
        _require("torch.nn.parallel.DistributedDataParallel._pre_forward").__name__,
    ),
    **{f"clip.{name}": (_CLIPPING, name) for name in CLIPS},
    **{f"exported_clip.{name}": (torch.nn.utils, name) for name in _EXPORTED_CLIPS if hasattr(torch.nn.utils, name)},
    **{f"scaler.{name}": (torch.amp.GradScaler, name) for name in ("__init__", *SCALER_METHODS)},
    "schedule": (torch.optim.lr_scheduler.LRScheduler, "step"),
    "schedule_on_plateau": (torch.optim.lr_scheduler.ReduceLROnPlateau, "step"),
    # A loader that shuffles tells which axis is the batch.
    "loader": (torch.utils.data.DataLoader, "__iter__"),
    "new_loader": (torch.utils.data.DataLoader, "__init__"),
    # Whether ranks get the same batches, and epochs the same order.
    "next_batch": (_require("torch.utils.data.dataloader._BaseDataLoaderIter"), "__next__"),
    "next_indices": (_require("torch.utils.data.dataloader._BaseDataLoaderIter"), "_next_index"),
    # Both take any attribute, so a freeze by the wrong one passes in silence.
    "module_attribute": (torch.nn.Module, "__setattr__"),
    "parameter_attribute": (torch.nn.Parameter, "__setattr__"),
}
if not MODES_SEE_INDEXING:
    PATCHES["assignment"] = torch.Tensor, "__setitem__"
if torch.distributed.is_available():
    # DDP averages only a backward that this call has announced. Lightning makes it by itself.
    PATCHES["announce_backward"] = _require("torch.distributed.Reducer"), "prepare_for_backward"
    PATCHES["destroy_group"] = torch.distributed, "destroy_process_group"

# Before 2.10 a slot does not tell what was packed into it, so a hook on one slot cannot be chained to ours.
SLOTS_SHOW_CONTENT = hasattr(SavedTensor, "data")
# Before 2.5 a node does not tell the shapes of the gradients that it takes, so only the engine can run it.
NODES_SHOW_SHAPES = torch.__version__ >= "2.5"
# Before 2.8 there is no way to ask which saved-tensor hooks are in force.
SHOWS_ACTIVE_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
# Before 2.7 collectives go past function modes, and raise no version counter either.
COLLECTIVES_REACH_MODES = hasattr(getattr(torch.distributed, "distributed_c10d", None), "handle_torch_function")
# In 2.3 each type of device has a function of its own for autocast's dtype.
AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")
# Before 2.7 dynamo skips a code object; later releases take a strategy for the frame and its callees.
HAS_FRAME_STRATEGIES = hasattr(_eval_frame, "set_code_exec_strategy")
# Before 2.6 `is_compiling` is false while a compiler traces the backward.
COMPILING_COVERS_BACKWARD = torch.__version__ >= "2.6"


def _is_compiling_or_tracing_backward() -> bool:
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


is_compiling = torch.compiler.is_compiling if COMPILING_COVERS_BACKWARD else _is_compiling_or_tracing_backward


def patch(undo: ExitStack, name: str, replace: Callable[[Any], Any]) -> None:
    """Put `replace(original)` in place of one of PATCHES, until `undo` closes."""
    owner, attribute = PATCHES[name]
    patching.patch(undo, owner, attribute, replace(getattr(owner, attribute)))


# Nodes are numbered as they are made, by each thread.
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")


def is_step_frame(frame: FrameType) -> bool:
    """Whether this frame runs an optimizer's hooks and its step."""
    return frame.f_code is _STEP_WRAPPER


def is_apply_frame(frame: FrameType) -> bool:
    return frame.f_code is apply_function.__code__


def apply_function(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return vars(_FunctionBase)["apply"](function, *args, **kwargs)


_scriptable: list[object] = []


def script_as(function: Callable[..., Any], operator: str) -> None:
    _scriptable.append(function)  # TorchScript remembers it by its id, which must not pass to another object
    _register_builtin(function, operator)


def modes() -> list[Any]:
    """This thread's function modes, the outermost first."""
    return [_mode_at(index) for index in range(_count_modes())]


def top_mode() -> Any:
    count = _count_modes()
    return _mode_at(count - 1) if count else None


def remove_mode(mode: Any) -> None:
    for other in reversed([pop_mode() for _ in range(_count_modes())]):
        if other is not mode:
            push_mode(other)


def set_modes(wanted: list[Any]) -> None:
    for _ in range(_count_modes()):
        pop_mode()
    for mode in wanted:
        push_mode(mode)


def set_version(tensor: torch.Tensor, version: int) -> None:
    """The function that does it has had two signatures, and this class around it only one."""
    preserving: Any = torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined]
    preserving.prev_version = version
    preserving.prev_versions = (version,)
    preserving.__exit__()


def will_execute(node: Any) -> bool:
    """Whether the running backward needs a gradient for `node`."""
    try:
        return node is not None and bool(_will_execute(node))
    except RuntimeError:  # it refuses to answer for an input of autograd.grad, which is wanted
        return True


def active_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks in force, where this torch tells."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) if SHOWS_ACTIVE_HOOKS else None


def has_hooks() -> bool:
    """Whether saved-tensor hooks are in force, or forbidden. Every torch refuses to forbid them while they are."""
    if not _hooks_are_allowed():
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def hide_from_checkpoint(pack: Any, their_hooks: tuple[Any, Any] | None) -> None:
    """From 2.16, selective checkpointing refuses the user's hooks. It looks past ours, to theirs, if so marked."""
    pack._checkpoint_internal = True
    pack._user_hooks = their_hooks


def slot_names(node: Any) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")]


def ignores_running_statistics(node: Any) -> bool:
    """Batch norm does in training mode, and so does the node of its second derivative. cuDNN's has no other mode."""
    name = node.name()
    in_training = getattr(node, "_saved_training", getattr(node, "_saved_train", "BackwardBackward" in name))
    return "BatchNorm" in name and bool(in_training)


def unpack_slot(node: Any, slot: str) -> Any:
    return node.saved_tensors if slot == "tensors" and is_custom(node) else getattr(node, f"_saved_{slot}")


def input_metadata(node: Any) -> list[Any]:
    """The `shape` and `dtype` of each gradient that a node takes."""
    return list(node._input_metadata)


def saved_attributes(node: Any) -> dict[str, str]:
    """The attribute that unpacks each of a node's slots, or that gives a number or a shape which it has saved."""
    if is_custom(node):
        return {"tensors": "saved_tensors"}
    return {name.removeprefix("_saved_"): name for name in dir(node) if name.startswith("_saved_")}


def tensor_like(node: Any, size: torch.Size, base: Any) -> Any:
    """An object with as much of a tensor as torchviz reads."""
    members = {"grad_fn": node, "_base": base, "size": lambda _: size, "_is_view": lambda _: base is not None}
    return type("Output", (), members)()


def is_custom(node: Any) -> bool:
    return isinstance(node, _FunctionBase)


def function_of(node: Any) -> Any:
    """The class of a custom Function's node, or None."""
    return getattr(node, "_forward_cls", None)


def shape_taken_by(node: Any, index: int) -> tuple[int, ...] | None:
    """Of one result of the op that made this node. None for a nested tensor, and where torch does not tell."""
    try:
        return tuple(int(size) for size in node._input_metadata[index].shape)
    except (RuntimeError, AttributeError, IndexError):
        return None


def is_custom_backward_frame(frame: FrameType) -> bool:
    """Whether the engine has called this frame to run the backward of the custom Function's node in its `self`."""
    methods = (getattr(torch.autograd.function.BackwardCFunction, name, None) for name in ("apply", "apply_boxed"))
    return any(frame.f_code is method.__code__ for method in methods if method)


def is_ddp_sink(node: Any) -> bool:
    """DDP puts it behind the model's outputs. It passes gradients on as they are, and tells the reducer."""
    return bool(node.name() == "_DDPSinkBackward")


def is_compiled(node: Any) -> bool:
    return bool(node._forward_cls.__module__.startswith("torch._functorch"))


def axis_of(node: Any) -> int:
    """A negative one is shown as an unsigned number."""
    axis: int = node._saved_dim
    return axis - 2**64 if axis >= 2**63 else axis


def hooks_of(tensor: torch.Tensor | None) -> dict[int, Any] | None:
    """What `register_hook` has added. The engine reads this very dict each time that it runs them."""
    return getattr(tensor, "_backward_hooks", None)


def unpacks_repeatedly(hooks: Any) -> bool:
    """Whether these saved-tensor hooks are known to bear a second backward. A checkpoint's `context_fn` does not."""
    if not is_checkpoint_hook(hooks):
        return isinstance(hooks, torch.autograd.graph.save_on_cpu) or type(hooks).__name__ == "_recomputation_hook"
    frame = inspect.getclosurevars(hooks.pack_hook).nonlocals.get("frame")
    if frame is None or frame.unpack_error_cb is not None:
        return False
    function = frame.recompute_fn
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    return "recompute_context" in cells and isinstance(cells["recompute_context"].cell_contents, nullcontext)


def raw_slots(node: Any, slot: str) -> tuple[Any, ...]:
    """What a node has saved under one name, which may be a list. Nothing is unpacked, so no hook runs."""
    try:
        raw = getattr(node, f"_raw_saved_{slot}")
    except (RuntimeError, AttributeError):  # a list that has been freed, or no tensor
        return ()
    return raw if isinstance(raw, tuple) else (raw,)


def is_backward_frame(frame: FrameType) -> bool:
    return any(frame.f_code is code for code in _BACKWARDS)


def decorated_in(frame: FrameType) -> Any:
    """The function that this frame runs for a decorator such as `no_grad`, or None."""
    return frame.f_locals.get("func") if frame.f_globals.get("__name__") == "torch.utils._contextlib" else None


def is_engine_frame(frame: FrameType) -> bool:
    return frame.f_code is _ENGINE


def engine_arguments(variables: dict[str, Any]) -> tuple[Any, bool, bool, Any, bool]:
    """From that frame's variables: the outputs, retain_graph, create_graph, the inputs, and whether it accumulates."""
    _, retains, creates_graph, inputs, *_ = variables["args"]
    return variables["t_outputs"], retains, creates_graph, inputs, variables["kwargs"].get("accumulate_grad", False)


def is_checkpoint_hook(hooks: object) -> bool:
    return isinstance(hooks, getattr(sys.modules.get("torch.utils.checkpoint"), "_checkpoint_hook", ()))


def is_sharded(tensor: torch.Tensor) -> bool:
    """Under FSDP2 or the older FSDP."""
    return any(hasattr(tensor, mark) for mark in ("_local_tensor", "_is_flat_param", "_fsdp_flattened"))


def initial_scale(scaler: torch.amp.GradScaler) -> float:
    return float(getattr(scaler, "_init_scale", 2.0**16))  # one that is off keeps none


def unscales_by_itself(optimizer: object) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def has_native_reducer(ddp: Any) -> bool:
    return not (getattr(ddp, "_use_python_reducer", False) or getattr(ddp, "_delay_all_reduce_params", None))


def reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    """In the order by which DDP's errors number them."""
    parameters = torch.nn.Module.named_parameters(ddp.module)
    return [each for name, each in parameters if each.requires_grad and name not in ddp.parameters_to_ignore]


def is_reentrant_checkpoint(node: Any) -> bool:
    return function_of(node) is getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointFunction", ())


def is_checkpoint_error(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointError", ()))


def default_device() -> torch.device | None:
    """The very object that `with torch.device(...)` or `set_default_device` has put in force."""
    return getattr(sys.modules.get(DEVICE_CONTEXT_MODULE), "CURRENT_DEVICE", None)


def cuda_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if AUTOCAST_TAKES_DEVICE else torch.get_autocast_gpu_dtype()


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each type of device on which autocast is on."""
    if AUTOCAST_TAKES_DEVICE:
        devices = [device for device in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(device)]
        return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}
    found = {"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {}
    return {**found, "cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else found


def is_autocast_enabled(block: Any) -> bool:
    return bool(block._enabled)


def onednn_has_bfloat16() -> bool:
    return bool(torch._C._has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Position and name of the arguments that a `torch.ops` operator declares it writes."""
    schema = getattr(getattr(operator, "default", operator), "_schema", None)
    arguments = schema.arguments if schema else []
    return [(index, a.name) for index, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]


def module_members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's children and its own tensors, read without running any of its code."""
    state = vars(module)
    return dict(state.get("_modules", {}).items()), {
        **dict(state.get("_parameters", {}).items()),
        **dict(state.get("_buffers", {}).items()),
    }


def parameters_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """Those of its children too, again without running any of its code."""
    found = {}
    seen = {id(module)}
    queue = [module]
    for current in queue:
        children, tensors = module_members(current)
        found.update({id(t): t for t in tensors.values() if isinstance(t, torch.nn.Parameter)})
        queue += [child for child in children.values() if child is not None and id(child) not in seen]
        seen.update(map(id, children.values()))
    return list(found.values())


def unsharded_parameters() -> dict[int, torch.Tensor]:
    """For FSDP2: the whole parameter that forwards use, by the id of the shard that optimizers step."""
    return {
        id(state.sharded_param): state._unsharded_param
        for state in gc.get_objects()
        if type(state).__name__ == "FSDPParam" and hasattr(state, "_unsharded_param")
    }


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def gradient_norms(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """In 2.3 the function for lists has kernels only for these two devices."""
    if all(gradient.is_cpu or gradient.is_cuda for gradient in gradients):
        return list(torch._foreach_norm(gradients))
    return [torch.linalg.vector_norm(gradient) for gradient in gradients]


def count_cuda_devices() -> int:
    """It leaves the driver alone, as the script may still fork or set CUDA_VISIBLE_DEVICES. 2.3 caches the answer."""
    count = torch.cuda.device_count()
    if forget := getattr(torch.cuda.device_count, "cache_clear", None):
        forget()
    return count


def never_compile(code: CodeType) -> None:
    """Keep dynamo from compiling a function of ours that runs between the pieces of a compiled region."""
    if HAS_FRAME_STRATEGIES:
        skip = _eval_frame._FrameAction.SKIP
        default = _eval_frame._FrameAction.DEFAULT
        _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(skip, default))
    else:
        _eval_frame.skip_code(code)


def rank() -> int | None:
    """Of this process, if it is one of several that train together."""
    return torch.distributed.get_rank() if is_distributed() and torch.distributed.get_world_size() > 1 else None


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
