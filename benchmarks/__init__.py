"""The measurements behind the tables in docs/. Run each from the repository's root with ``python -m``."""
