"""Why a call gets no kernel."""


class Unsupported(Exception):
    """No kernel should serve this work. The message says why, and `explain` prints it.

    Every refusal is one of these, whether it comes from a compiler, a back end or the cost model.
    """


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot serve the call."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message  # as `explain` would print it

    @classmethod
    def declined(cls, backend: str, reason: str) -> "BackendError":
        return cls(f"backend={backend!r} cannot serve this call: {reason}.", reason)
