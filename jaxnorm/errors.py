"""Why a call gets no kernel."""


class Unsupported(Exception):
    """No kernel should serve this work. The message says why, and `explain` prints it.

    Every refusal is one of these, whether it comes from a compiler, a back end or the cost model.
    """


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot serve the call."""
