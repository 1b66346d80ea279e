"""What each function of PyTorch does to its arguments, as far as the recorder cares."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import torch

from graphcheck.agent.torch_api import internals, wrappers
from graphcheck.base import op_names

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]


class Role(Enum):
    """What the function mode does about a function."""

    INERT = auto()  # reads no values, or is watched elsewhere
    OP = auto()
    OBSERVED_OP = auto()
    READS_GRAD = auto()
    SETS_GRAD = auto()
    SETS_FLAG = auto()
    SETS_GRAD_MODE = auto()
    ADDS_HOOK = auto()
    SHARES_MEMORY = auto()
    LENDS_STORAGE = auto()


class TorchFunction(NamedTuple):
    """What the function mode needs to know of one function. `describe` works it out once."""

    name: str
    role: Role
    # The arguments whose values reach the result; the others give an index, a shape or a dtype.
    carriers: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None
    targets: Callable[[Args, Kwargs], Any] | None = None
    converts_to_python: bool = False  # as `item()` and `numpy()` do
    rebuilds: bool = False  # it makes a tensor of Python or NumPy values
    adds: bool = False
    weighs: bool = False  # it multiplies by a matrix or a kernel
    compares: bool = False  # it tells how far its first argument is from its second
    may_make_nan: bool = False  # from ordinary values, in its result or its gradient
    has_mode: bool = False  # it computes something else in eval mode
    omission: wrappers.Omission | None = None


def op_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INERT = op_set("""
    size dim ndimension numel nelement stride storage_offset element_size data_ptr get_device __len__ __hash__
    __repr__ __format__ __bool__ __dir__ __deepcopy__ __reduce_ex__ __setstate__ backward grad
    register_post_accumulate_grad_hook retain_grad share_memory_ record_stream
""").union(internals.PROFILER_MARKS)
_TENSOR_PROPERTIES = op_set("data T mT H mH real imag")
_ROLES = {
    "grad.__get__": Role.READS_GRAD,
    internals.GRAD_GETTER: Role.READS_GRAD,
    "grad.__set__": Role.SETS_GRAD,
    internals.GRAD_SETTER: Role.SETS_GRAD,
    "grad.__delete__": Role.SETS_GRAD,
    "requires_grad.__set__": Role.SETS_FLAG,
    "requires_grad_": Role.SETS_FLAG,
    internals.GRAD_MODE_SETTER: Role.SETS_GRAD_MODE,
    "register_hook": Role.ADDS_HOOK,
    "numpy": Role.SHARES_MEMORY,
    "__array__": Role.SHARES_MEMORY,
    "__dlpack__": Role.SHARES_MEMORY,
    "untyped_storage": Role.LENDS_STORAGE,
    "storage": Role.LENDS_STORAGE,
}
_OPERATORS = op_set("""
    __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__
    __ilshift__ __irshift__ __setitem__ data.__set__
""")
COLLECTIVES = op_set("""
    all_reduce all_reduce_coalesced broadcast reduce recv irecv scatter all_gather all_gather_into_tensor
    all_gather_single reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single
""")
_SHAPE_ONLY = op_set("new_zeros new_ones new_full new_empty new_empty_strided")
_FIRST_ONLY = op_set("to type_as expand_as view_as reshape_as")
_INDEXED = op_set("""
    __getitem__ __setitem__ gather index_select take take_along_dim scatter_add scatter_add_
    index_add index_add_ index_put index_put_ masked_fill masked_fill_ masked_select where cross_entropy nll_loss
""")
ALIASING = op_set("data detach")  # they read no values
ADDING = op_set("add add_ sub sub_ subtract rsub __rsub__ __radd__ __iadd__ __isub__ stack cat")
DISTANCES = op_set("dist pairwise_distance cosine_similarity")
LOSSES = op_set("""
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div cross_entropy binary_cross_entropy
    binary_cross_entropy_with_logits poisson_nll_loss gaussian_nll_loss cosine_embedding_loss
""")
# These have a pole or an edge, at which their value or their slope is not finite.
SINGULAR = op_set("""
    log log2 log10 log1p logit xlogy sqrt rsqrt pow rpow ipow exp expm1 div rdiv idiv truediv rtruediv itruediv divide
    true_divide reciprocal acos asin atanh acosh atan2 tan std var std_mean norm linalg_norm linalg_vector_norm cdist
    logsumexp linalg_svd linalg_eigh
""")
WEIGHING = op_set("matmul __matmul__ __rmatmul__ mm mv addmm einsum linear embedding conv1d conv2d conv3d")

_SHORT_TABLE = 8

_known: dict[Any, TorchFunction] = {}
lookup = _known.get


def describe(func: Any, args: Args, kwargs: Kwargs, observed: Container[str]) -> TorchFunction:
    """For the recorder, which then finds it by `lookup`."""
    function = classify(func, args, kwargs)
    if function.role is Role.OP and function.name in observed:
        function = function._replace(role=Role.OBSERVED_OP)
    if len(_known) < 10_000:  # a program may make functions without end
        _known[func] = function
    return function


def classify(func: Any, args: Args, kwargs: Kwargs) -> TorchFunction:
    name = getattr(func, "__name__", "").removesuffix(".default")
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        name = attribute if attribute in _TENSOR_PROPERTIES and name == "__get__" else f"{attribute}.{name}"
    inert = name in _INERT or name.startswith("is_") or (name.endswith("__") and "." in name and name != "data.__set__")
    role = _ROLES.get(name, Role.INERT if inert else Role.OP)
    return TorchFunction(
        name,
        role,
        _carriers(name),
        _targets(func, name),
        converts_to_python=name in op_names.CONVERSIONS_TO_PYTHON,
        rebuilds=name in op_names.REBUILDS,
        adds=name in ADDING,
        weighs=name in WEIGHING,
        compares=name in LOSSES or name in DISTANCES,
        may_make_nan=name.strip("_") in SINGULAR or name in LOSSES or name in ("nll_loss", "softmax", "log_softmax"),
        has_mode=name in op_names.WITH_MODE,
        omission=wrappers.omission_in(func, args, kwargs),
    )


def _carriers(name: str) -> Callable[[list[torch.Tensor]], list[torch.Tensor]] | None:
    if name in _SHAPE_ONLY or name.endswith("_like"):
        return lambda tensors: []
    if name in _FIRST_ONLY:
        return lambda tensors: tensors[:1]
    if name == "new_tensor":
        return lambda tensors: tensors[1:]
    if name in ("scatter", "scatter_"):  # with a number as its source, it is a one-hot code of the index
        return lambda tensors: tensors if len(tensors) == 2 and not tensors[0].requires_grad else _unindexed(tensors)
    return _unindexed if name in _INDEXED else None


def _unindexed(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [t for t in tensors if t is tensors[0] or t.is_floating_point() or t.is_complex()]


def _targets(func: Any, name: str) -> Callable[[Args, Kwargs], Any] | None:
    module = getattr(func, "__module__", None) or ""
    if module.startswith(internals.OPERATORS_MODULE) and (written := internals.written_arguments(func)):
        return lambda args, kwargs: tensors_in(argument(args, kwargs, i, key) for i, key in written)
    in_place = name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if in_place or (name in COLLECTIVES and module.startswith("torch.distributed")):
        return _first_argument
    return _HIDDEN_WRITERS.get(name)


def _first_argument(args: Args, kwargs: Kwargs) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def _renormed_weight(args: Args, kwargs: Kwargs) -> Any:
    return args[1] if kwargs.get("max_norm") is not None else None


def _updated_statistics(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """They follow the input in `torch.nn.functional`, and the weight and the bias in `torch`."""
    by_position = args[3:5] if len(args) > 3 else () if "running_mean" in kwargs else args[1:3]
    updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats"))
    return tensors_in((*by_position, kwargs.get("running_mean"), kwargs.get("running_var"))) if updates else []


# Functions that write an argument although neither their name, `inplace=` nor `out=` says so. Each has a function of
# the call's arguments that gives what it writes: a tensor, a list of tensors, or None.
_HIDDEN_WRITERS: dict[str, Callable[[Args, Kwargs], Any]] = {
    **dict.fromkeys(op_names.UPDATE_STATISTICS, _updated_statistics),
    **dict.fromkeys(op_names.RENORM_WEIGHT, _renormed_weight),
}


def argument(args: Args, kwargs: Mapping[str, Any], position: int, keyword: str, default: Any = None) -> Any:
    """However it was passed."""
    return args[position] if position < len(args) else kwargs.get(keyword, default)


def targets_of(function: TorchFunction, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that this call writes."""
    if function.targets and (targets := tensors_in((function.targets(args, kwargs),))):
        return targets
    if kwargs.get("inplace"):
        return tensors_in(args[:1])
    return tensors_in((kwargs["out"],)) if "out" in kwargs else []


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [item for item in value if isinstance(item, torch.Tensor)]
    return tensors


def tensors_in_nested(values: Iterable[Any], depth: int = 8) -> list[torch.Tensor]:
    """In lists of lists too, as `torch.tensor` takes them. A long table of plain numbers is told by its first row."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)) and value and depth:
            is_table = isinstance(value[0], (list, tuple))
            if not is_table or len(value) <= _SHORT_TABLE or tensors_in_nested(value[:1], depth - 1):
                tensors += tensors_in_nested(value, depth - 1) if is_table else tensors_in(value)
    return tensors


def reduction_of(kwargs: Mapping[str, Any]) -> str:
    """What a loss function does with its elements. The older `reduce` and `size_average` win over `reduction`."""
    size_average, reduce = kwargs.get("size_average"), kwargs.get("reduce")
    if size_average is None and reduce is None:
        return str(kwargs.get("reduction", "mean"))
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
