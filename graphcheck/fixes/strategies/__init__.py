"""A file for each way to repair a conflict. Each proposes edits, or raises `NotApplicable`; none runs anything."""
