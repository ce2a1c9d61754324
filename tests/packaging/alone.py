"""Shows that `core` or `plugin-NAME` needs no more than it declares. tox runs this before it adds any test tool."""

import contextlib
import gc
import importlib
import importlib.util
import io
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

if __name__ == "__main__":
    assert not importlib.util.find_spec("pytest"), "the test tools could hide a dependency that is not declared"
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    os.environ["OMP_NUM_THREADS"] = "1"
    gc.disable()  # nearly all of this job is importing
    import declared
    import first_uses

    name = sys.argv[1].removeprefix("plugin-")
    distribution = metadata.distribution("drawbar" if name == "core" else f"drawbar-{name}")
    if undeclared := declared.undeclared_imports(distribution):
        sys.exit("\n".join(undeclared))
    for module in (modules := declared.modules_of(distribution)):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:  # a module that serves an optional extra may need it
            if not any(re.match(rf"{error.name}\b.*extra == .(?!test)", line) for line in distribution.requires):
                raise
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        os.environ["XDG_CACHE_HOME"] = folder
        getattr(first_uses, name)()
    gc.freeze()
    print(f"{distribution.name} imports its {len(modules)} modules and works with only its declared dependencies")
