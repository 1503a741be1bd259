"""The exceptions and the warning that Fusewright raises."""


class FusewrightError(RuntimeError):
    """The base of every error that Fusewright raises on its own account."""


class ToolchainError(FusewrightError):
    """A compiler or a driver is missing, or it rejected generated source."""


class LayoutError(FusewrightError):
    """An op returned a tensor that differs from what its fake kernel promised."""


class CheckError(FusewrightError):
    """With the option `check`, a kernel stored something other than what the interpreter computes."""


class UntracedSizeError(FusewrightError, ValueError):
    """An exported file was called with sizes at which the model's Python may take another path."""


class Unsupported(FusewrightError):
    """Something cannot be compiled, for the reason given. Whoever catches this leaves the work to PyTorch."""


class FusewrightWarning(UserWarning):
    """A call gives the right result, but more slowly than it could."""
