"""What torch's compiler is doing on this thread."""

from gan_zero.torch_private import find

_compile_context = find("_guards.CompileContext.try_get", "")


def in_compiler() -> bool:
    """Whether the compiler is building a graph or its guards, and not running one."""
    return _compile_context() is not None
