"""Print each requirement that users can install, pinned to the lowest version that it allows."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [listed for name, listed in project["optional-dependencies"].items() if name != "dev"]
for requirement in sorted(set(project["dependencies"]).union(*extras)):
    if ">=" not in requirement:
        sys.exit(f"{requirement} has no lowest version. Give it one with >= in pyproject.toml.")
    print(requirement.replace(">=", "==", 1))
