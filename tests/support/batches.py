"""A folder with a tiny model and its samples, and ways to run batches in it."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import PLAIN, normal, parse

SENDS_SIGNALS = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def tiny():
    return parse("g (float[N,32] x) => (float[N,16] y) { y = MatMul(x, w) }", w=(32, 16))


def stock(*models):
    """In the current folder."""
    for name in models:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(tiny(), name)
    np.save("calib.npy", normal(16, 32))
    Path("plain.alls").write_text(PLAIN)


def job_file(text, name="jobs.toml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def statuses(batch):
    return {job.name: job.status for job in batch.jobs}


def start(*words):
    command = [sys.executable, "-m", "qc.compiler", "batch", *words]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell would pass on "ignore".
    try:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    finally:
        signal.signal(signal.SIGINT, previous)


def until(condition):
    """The limit only keeps a broken test from hanging."""
    for _ in range(12_000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise TimeoutError
