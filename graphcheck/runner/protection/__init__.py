"""Keeps a dry run from changing the user's files, while the script still reads back what it wrote.

Three guards do it. A mount holds back every write to the project, where the kernel allows one. Patches hold back
Python's writes elsewhere. Landlock refuses the rest. Real files are never touched, so there is nothing to restore.
"""
