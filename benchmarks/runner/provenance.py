"""What a figure was measured on."""

import platform
import re
import subprocess
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Self

import torch

from benchmarks.runner.isolation import ROOT

LIBRARIES = ("torch", "transformers", "timm", "diffusers", "peft")


@dataclass(kw_only=True)
class Provenance:
    machine: str
    versions: dict[str, str]
    commit: str | None  # None outside a git checkout.

    @classmethod
    def here(cls, device: str) -> Self:
        versions = {name: found.version for name in LIBRARIES for found in list(distributions(name=name))[:1]}
        # Through the shell, so that a machine without git has no commit either.
        git = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
        return cls(machine=machine_name(device), versions=versions, commit=git.stdout.strip() or None)

    def describe(self) -> str:
        return f"{self.machine}; " + ", ".join(f"{name} {version}" for name, version in self.versions.items())


def machine_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
