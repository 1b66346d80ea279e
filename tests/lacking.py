"""The tests whose programs need something that the installed torch lacks, by a pattern for their ids."""

import re
from importlib.util import find_spec

import torch

from graphcheck.agent.torch_api import internals

LACKS = {
    "fused optimizers on the CPU": (
        torch.__version__ < "2.4",
        r"fused|test_a_silent_overwrite_is_reported_exactly|test_monitor_really_runs",
    ),
    "selective checkpointing": (torch.__version__ < "2.4", r"selective"),
    "custom operators": (torch.__version__ < "2.4", r"a custom operator"),
    "full jagged tensors": (torch.__version__ < "2.5", r"ok_nested_tensors"),
    "generators that pickle or script": (torch.__version__ < "2.4", r"round_trip\(torch.Generator|script\(scriptable"),
    "compiled transforms or cond": (
        torch.__version__ < "2.4",
        r"dynamo_first_met|a compiled transform|\[cond\]|compile_is_switched_off",
    ),
    "get_total_norm": (not hasattr(torch.nn.utils, "get_total_norm"), r"car_mask_mixed_precision"),
    "TorchScript": (not hasattr(torch.jit, "script"), r"ok_jit_script_cell|torch\.jit\.|can_be_scripted"),
    "nvtx that needs a device": (torch.version.cuda is not None, r"nvtx"),
    "collectives that modes see": (
        not internals.COLLECTIVES_REACH_MODES,
        r"unsynced-gradient|a step after no_sync|for one DDP forward|two_ranks|a_late_collective"
        r"|a call through (an alias of )?\.module|a method that DDP's wrapper lacks",
    ),
    "indexing that modes see": (
        not internals.MODES_SEE_INDEXING,
        r"a view made under no_grad|eval on only one of two|eval only for the final test|greenhouse_sensor_fusion\]",
    ),
    "slots that show their hooks": (
        not internals.SLOTS_SHOW_CONTENT,
        r"none_of_the_programs_code_runs|ok_user_saved_tensor_hooks|a_nan_late.*brings|cannot_heal.*torch\.zeros"
        r"|group_advantage_zero",
    ),
    "nodes that show their shapes": (
        not internals.NODES_SHOW_SHAPES,
        r"top_one_experts|what_cannot_run_twice|the_map_of_random_losses|a_term_whose_(gradient_is_nothing|weight_is_zero)"
        r"|behind_two_that_start_at_zero|the_map_has_a_key|terms_are_measured_through|have_their_names_and_shapes"
        r"|a_map_that_was_only_corrected|a_run_that_does_not_measure|a_router_that_has_died|users_names.*first second"
        r"|sizes_are_those_of_autograd|a_term_that_only_seems|on_its_line\[(as many positions as|a view in place of"
        r"|a cross entropy on (one output|squeezed)|a map of classes that is flattened)",
    ),
    "attention that bears a fully masked row": (torch.__version__ < "2.5", r"inverted padding mask"),
    "error for these two ops": (torch.__version__ >= "2.16", r"second derivative of cdist|huber_loss have different"),
    "build lock that outlives its process": (torch.__version__ >= "2.16", r"leaves_no_lock\[mount"),
    "use for a project's `cuda`": (find_spec("cuda") is not None, r"installed_for_editing"),
    "weights in l1_loss": (torch.__version__ < "2.6", r"ok_weighted_l1_loss"),
    "public fully_shard": (torch.__version__ < "2.6", r"sharded_chunked_loss|\[sharded-parameter\]"),
}


def lack_of(test_id):
    return next((what for what, (lacks, ids) in LACKS.items() if lacks and re.search(ids, test_id)), None)
