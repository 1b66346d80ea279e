"""The tests that only `make test-all` runs. Each takes many seconds, and CI has others on the same feature."""

import re

_NAMES = (
    # CI runs one bug and one correct program on two ranks, and each framework once.
    r"test_the_command\[(frameworks/(ddp_key_queue.fixed|ok_ddp_siamese)|learning/policy_tuning_two_ranks)",
    r"prints_the_same\[(harm/ok_long_signal_filter|awkward/ok_compile_backends)",
    r"test_it_works_under_a_frameworks_trainer\[frameworks/ok_hf",
    r"test_equal_findings_of_the_ranks_become_one\[FSDP2",
    r"test_the_command\[ranks/(?!logged_mean_on_the_leader\]|tide_model_leader_clips\])",
    r"test_ranks.py::.*\[.*(four|both receive|two groups|two lines|and a barrier|late, after|flat)",
    r"test_distributed.py::test_(a_late_collective|the_monitor_leaves|under_accelerate|under_lightning)",
    # These are for Windows. On Linux, tests/process does the same.
    r"test_commands.py::test_(a_loader_with_spawned|fix_proves|run_finds_a_conflict_in_a_later)",
    # CI does these in forks, or with another command.
    r"test_fix_and_monitor_work_across_environments",
    r"test_fast_forward.py::test_(fix_repairs_a_late_phase|the_report_begins_below|a_function_that_counts)",
    r"test_fix.py::test_(an_endless_unseeded|nothing_is_proved_of)",
    # CI checks the text of each edit, and proves one with each kind of reference.
    r"test_the_edit_that_the_help_names_is_proved\[(?!inference mode as|no_grad around a t|no step for|a new)",
    # CI has the parts of these in tests/quick/test_experiments.py.
    r"test_the_reference_keeps_the_strides_that|adds_in_a_random_order\[deterministic on",
    r"test_the_trainer_fine_tunes_a_7b_model",
    r"test_the_marker_takes_a_baseline",
    r"test_every_fixture_with_subclassed_inputs",
    # CI repairs a notebook, and has these for scripts.
    r"test_notebook_commands.py::test_a_(late_conflict|baseline)",
    # CI has the same oracles on fixed programs, and the same guards in one run.
    r"test_nine_in_ten_random_programs",
    r"test_a_background_uploader_sends_nothing_from_the_second_run",
    # CI has one reason not to fork, and compares the script's module with that of a new process.
    r"test_fork_server.py::(.*\[(variable|library)|test_a_spawned)",
    # CI has the same with the current IPython.
    r"test_notebook.py::.*\[colab",
)


def is_exhaustive(test):
    return any(re.search(name, test) for name in _NAMES)
