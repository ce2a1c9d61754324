"""Commands for studying runs. Each is a module of its own, imported only when it is run."""

__all__: list[str] = []
