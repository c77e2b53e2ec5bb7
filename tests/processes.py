"""Running code in a new process, without Triton's interpreter."""

import os
import subprocess
import sys


def script(*args, **env):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | env
    done = subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout.split()


def python(code, **env):
    return script("-c", code, **env)
