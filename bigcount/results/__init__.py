"""The result of a count: its table, its summary, and its exports."""
