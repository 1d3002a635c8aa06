"""How well sections are registered: the figures of docs/registration-method.md."""
