"""How right the counts are: the figures of docs/accuracy.md and docs/auditing.md."""
