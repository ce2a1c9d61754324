"""Installs into a tox environment the wheels that its name calls for, with nothing but their declared dependencies.

A second call, with --for-tests, adds the test tools and the plugins' `test` extras.
"""

import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path


def required_wheels(wheel: Path) -> list[Path]:
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA")))
    names = re.findall(r"(?m)^Requires-Dist: drawbar-(\w+)", metadata.decode())
    return [found for name in names for found in wheel.parent.glob(f"drawbar_{name}-*.whl")]


work_dir, name, for_tests = Path(sys.argv[1]), sys.argv[2], "--for-tests" in sys.argv[3:]
site_packages = Path(sysconfig.get_path("purelib"))
base, tools = (work_dir / layer / site_packages.relative_to(sys.prefix) for layer in ("base", "tools"))
core = list(work_dir.glob("dist/drawbar-*.whl"))
if not core or not base.is_dir() or not tools.is_dir():
    sys.exit(f"Run the environments that this one depends on first: tox -e base,tools,wheels,{name}")
(site_packages / "borrowed.pth").write_text(f"{tools}\n{base}\n" if for_tests else f"{base}\n")

has_own_torch = name.startswith("torch-")
pattern = "*" if name in ("all", "types") or has_own_torch else name.removeprefix("plugin-")
plugins = sorted(work_dir.glob(f"dist/drawbar_{pattern}-*.whl"))
# Our own distributions are not on the index, so one that a plugin requires must be named too.
needed = {wheel for plugin in plugins for wheel in required_wheels(plugin)}.difference(plugins)
extra = "[test]" if for_tests else ""
if not for_tests or (plugins and name != "types"):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    pip += [] if has_own_torch else ["--constraint", "constraints.txt"]
    subprocess.run([*pip, *core, *needed, *(f"{wheel}{extra}" for wheel in plugins)], check=True)
