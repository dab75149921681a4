"""Runs cases in a process per library, and reports their times."""
