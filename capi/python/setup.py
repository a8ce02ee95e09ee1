"""Builds the C library, and puts it and its header into the package."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class Build(build_py):
    def run(self) -> None:
        super().run()
        with tempfile.TemporaryDirectory() as prefix:
            subprocess.run([Path(__file__).resolve().parents[1] / "install", prefix], check=True)
            for file in ("lib/libfencepool.so", "include/fencepool.h"):
                shutil.copy(Path(prefix, file), Path(self.build_lib, "fencepool_torch"))


class Binary(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class Wheel(bdist_wheel):
    """The library is loaded with ctypes, so one wheel serves every Python 3."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(cmdclass={"build_py": Build, "bdist_wheel": Wheel}, distclass=Binary)
