"""The tests that only `make test-all` runs. They take long, and CI has others on the same feature."""

import re
import zlib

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
    r"test_properties.py::.*\[more seeds",
    r"test_a_background_uploader_sends_nothing_from_the_second_run",
    # CI has one reason not to fork, and compares the script's module with that of a new process.
    r"test_fork_server.py::(.*\[(variable|library)|test_a_spawned)",
    # CI has the same with the current IPython.
    r"test_notebook.py::.*\[colab",
)
# Of these long lists of programs, CI runs a third, which is always the same. None is about the safety of files.
_SAMPLED = (
    r"test_windows_at_random_calls_raise_no_alarm",
    r"test_windows_inside_the_programs_own_blocks",
    r"test_renaming_and_comments_change_nothing",
    r"test_a_conflict_in_a_later_phase_is_found_and_names",
    r"test_no_weights.py::test_a_fixture_is_judged",
    r"test_ranks.py::test_a_correct_program_raises_no_alarm",
    r"test_a_tempting_or_intricate_program",
    r"test_the_help_of_a_labelled_case_is_exact",
)


def is_exhaustive(test):
    is_in_sample = zlib.crc32(test.encode()) % 3 == 0
    return any(re.search(name, test) for name in (_NAMES if is_in_sample else _NAMES + _SAMPLED))
