"""Speeds up Triton's interpreter, which patches the whole language module again at every call of a device function."""

import pytest
from support.kernels import IS_INTERPRETED


@pytest.fixture(autouse=True)
def patch_language_once_per_launch(monkeypatch):
    if not IS_INTERPRETED:
        return
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang
    launch_kernel = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_new_module(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_unpatched_kernel(*arguments, **keywords):
        patched_modules.clear()
        return launch_kernel(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_new_module)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched_kernel)
