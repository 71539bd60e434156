"""The `fedveil` command. Every module is private; docs/reference/python.md says what is public."""

__all__: list[str] = []
