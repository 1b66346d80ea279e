"""A file for each way to carry out a remedy. Those with a leading underscore are parts that several share.

Each has `REMEDIES`, and `propose(program, conflicts)`, which yields edits or raises `NotApplicable`.
"""
