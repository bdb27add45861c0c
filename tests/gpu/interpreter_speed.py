"""Triton's interpreter patches the whole language at each call of a device function. Once a launch is enough."""

from triton.runtime import interpreter

launch, patched = interpreter.GridExecutor.__call__, set()


def launch_afresh(self, *args, **kwargs):
    patched.clear()
    return launch(self, *args, **kwargs)


def call(self, *args, **kwargs):
    if (package := self.fn.__module__.partition(".")[0]) not in patched:
        patched.add(package)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*args, **kwargs)


interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call
