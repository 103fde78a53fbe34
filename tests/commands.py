import subprocess
import sys
from pathlib import Path


def command(name, *arguments, stdin=b""):
    done = subprocess.run([Path(sys.executable).with_name(name), *arguments], input=stdin, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()
