"""Print what users and the tests install, with each lower bound in pyproject.toml turned into an exact version."""

import sys
import tomllib
from pathlib import Path

# Tools and peers, and PyTorch, whose older builds bring gigabytes of CUDA with them.
LEFT_OUT = ("lint", "package", "bench", "examples", "torch")

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
groups = {"dependencies": project["dependencies"], **project["optional-dependencies"]}
for group, requirements in groups.items():
    for requirement in requirements:
        if group in LEFT_OUT or requirement.startswith(f"{project['name']}["):
            continue
        if ">=" not in requirement and group != "test":
            sys.exit(f"{requirement} in {group} has no lower bound")
        print(requirement.replace(">=", "=="))
