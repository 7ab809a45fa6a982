"""Builds one library. builder.py runs it as a child process, with `load`'s arguments as JSON.

A child keeps changes to PATH, torch's memory of failed builds, and a library that crashes
as it loads, out of the user's process. It must not import abnkit, which would build again.
"""

import json
import shlex
import sys

if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    sys.path[:] = request.pop("sys_path")

    from torch.utils import cpp_extension

    # torch passes this folder to the linker unquoted, which fails if it has a space.
    cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)
    cpp_extension.load(**request, is_python_module=False, verbose=True)
