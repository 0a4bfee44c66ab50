"""What `torch.compile` needs of the system, which installing PyTorch does not bring."""

import os
import shutil
import sys
import sysconfig


def missing_tools(gpu: bool) -> tuple[str, str] | None:
    """Look where Triton and Inductor do. Return what is missing, and the command for it."""
    if sys.platform != "linux":
        return None
    language, variable, usual = ("C", "CC", ["gcc", "clang"]) if gpu else ("C++", "CXX", ["g++"])
    commands = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, commands)):
        missing = f"a {language} compiler ({' or '.join(commands)})"
    elif not os.path.exists(f"{sysconfig.get_path('include', 'posix_prefix')}/Python.h"):
        missing = "Python.h"
    else:
        return None
    fix = f"sudo apt install build-essential python3.{sys.version_info.minor}-dev (on Ubuntu)"
    return f"torch.compile will fail here: it cannot find {missing}", fix
