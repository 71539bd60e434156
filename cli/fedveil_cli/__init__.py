"""The `fedveil` command. Every module is private; see docs/reference/job.md for the public surface."""

__all__: list[str] = []
