"""Builds a library that compiles in a second, with real processes and the real compiler."""

import dataclasses
import os
import platform
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from abnkit.jit import builder, cache, loader
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec, cpu_spec
from tests.processes import finish, start

LOAD = """
import ctypes, os, pathlib
from abnkit.jit import loader, spec
tiny = spec.BuildSpec("abnkit_tiny", pathlib.Path(os.environ["SOURCES"]), ("src",), ())
print(ctypes.CDLL(str(loader.load(tiny))).answer())
"""


class Tiny:
    def __init__(self, folder):
        self.root, self.cache = folder / "my sources", folder / "my cache"
        (self.root / "src").mkdir(parents=True)
        source = '#include "answer.h"\nextern "C" int answer() { return ANSWER; }\n'
        (self.root / "src" / "tiny.cpp").write_text(source)
        self.set_header("#define ANSWER 42")
        # The reference backend keeps the import from building the real kernels here.
        self.variables = {"SOURCES": self.root, "ABNKIT_CACHE": self.cache}
        self.variables["ABNKIT_BACKEND"] = "reference"

    def set_header(self, text):
        (self.root / "src" / "answer.h").write_text(text + "\n")

    @property
    def spec(self):
        return BuildSpec("abnkit_tiny", self.root, ("src",), ())

    def start(self, prelude="", **variables):
        return start(prelude + LOAD, **{**self.variables, **variables})

    def builds(self, prelude="", answer="42", **variables):
        """Loads in a new process, and says whether it had to compile."""
        out, err = finish(self.start(prelude, **variables))
        assert out == answer
        return "compiling" in err

    def library(self):
        (library,) = self.cache.glob("*/*.so")
        return library


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    tiny = Tiny(tmp_path)
    monkeypatch.setenv("ABNKIT_CACHE", str(tiny.cache))
    return tiny


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_builds_once_with_progress_then_needs_no_tools(tiny):
    out, err = finish(tiny.start())
    assert out == "42"
    assert "compiling abnkit_tiny" in err and "[1/2] tiny.o" in err
    assert not tiny.builds(PATH="", CXX="/no/compiler")
    tiny.set_header("#define ANSWER 7")
    assert tiny.builds(answer="7")


def test_key_covers_flags_torch_and_machine(tiny, monkeypatch):
    keys = [tiny.spec.key, dataclasses.replace(tiny.spec, flags=("-O3",)).key]
    monkeypatch.setattr(torch, "__version__", "9.0")
    keys.append(tiny.spec.key)
    monkeypatch.setattr(torch.version, "git_version", "a later commit")
    keys.append(tiny.spec.key)
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    keys.append(tiny.spec.key)
    keys += [cpu_spec(name).key for name in ("avx512", "avx2", "generic")]
    assert len(set(keys)) == len(keys)


def test_killed_build_blocks_nobody(tiny, tmp_path):
    compiling = tmp_path / "compiling"
    stuck = script(
        tmp_path / "c++",
        f'case "$*" in *tiny.cpp*) touch {compiling}; sleep 20;; esac\nexec c++ "$@"',
    )
    victim = tiny.start(CXX=stuck)
    while not compiling.exists():
        assert victim.poll() is None
        time.sleep(0.05)
    waiting = tiny.start()
    assert "waiting for another process" in waiting.stderr.readline()
    os.killpg(victim.pid, signal.SIGKILL)
    finish(victim, -signal.SIGKILL)
    assert finish(waiting)[0] == "42"
    assert not list(tiny.cache.glob("*/build-*"))


@pytest.mark.parametrize("damage", ["truncated", "whole but unloadable"])
def test_bad_library_is_rebuilt(tiny, damage):
    library = loader.rebuild(tiny.spec)
    if damage == "truncated":
        library.write_bytes(library.read_bytes()[:5000])
    else:
        (tiny.cache / "junk").write_text("not a library")
        cache.Entry(library.parent).publish(tiny.cache / "junk")
    assert tiny.builds()
    assert tiny.library().stat().st_size > 5000


def test_failure_is_shared_by_those_who_waited_and_by_later_imports(tiny, tmp_path):
    go = tmp_path / "go"
    wait = f"while [ ! -e {go} ]; do sleep 0.1; done; echo error: out of luck; exit 1"
    failing = script(tmp_path / "c++", f'case "$*" in *tiny.cpp*) {wait};; esac\nexec c++ "$@"')
    first = tiny.start(CXX=failing)
    assert "compiling" in first.stderr.readline()
    second = tiny.start(CXX=failing)
    assert "waiting" in second.stderr.readline()
    go.touch()
    errors = [finish(process, 1)[1] for process in (first, second)]
    assert all("out of luck" in error and "doctor --rebuild" in error for error in errors)
    later = finish(tiny.start(CXX=failing), 1)[1]
    assert "compiling" not in errors[1] + later
    log = Path(re.search(r"The log is (.*?\.log)", later)[1])
    assert "out of luck" in log.read_text()
    assert tiny.builds()  # with another compiler
    assert not log.exists()


@pytest.mark.parametrize("fix", ["rebuild", "log", "source", "compiler", "MAX_JOBS", "accident"])
def test_failed_build_is_tried_again(tiny, tmp_path, monkeypatch, fix):
    """The build itself is faked. The test above has a real one fail and then succeed."""
    errors = ["No space left on device" if fix == "accident" else "error: out of luck"]

    def fail_once(spec, folder, tools, log, started):
        log.write_text("".join(errors))
        if errors:
            return bool(errors.pop())
        command = ["c++", "-shared", "-o", f"{spec.name}.so", *spec.sources]
        return subprocess.call(command, cwd=folder)

    monkeypatch.setattr(builder, "_compile", fail_once)
    body = 'exec c++ "$@"'
    monkeypatch.setenv("CXX", str(script(tmp_path / "c++", body)))
    with pytest.raises(BuildError, match="cut short" if fix == "accident" else "out of luck"):
        loader.load(tiny.spec)
    if fix != "accident":
        with pytest.raises(BuildError, match="out of luck"):
            loader.load(tiny.spec)
    fixs = {
        "rebuild": lambda: loader.rebuild(tiny.spec),
        "log": lambda: next(tiny.cache.glob("*/failed-*.log")).unlink(),
        "source": lambda: tiny.set_header("#define ANSWER 7"),
        "compiler": lambda: script(tmp_path / "c++", body),
        "MAX_JOBS": lambda: monkeypatch.setenv("MAX_JOBS", "7"),
        "accident": lambda: None,
    }
    fixs[fix]()
    assert loader.load(tiny.spec) == tiny.library()


@pytest.mark.parametrize("form", ["{launcher!r} c++ -DUNUSED", "{compiler}"])
def test_compiler_may_have_a_launcher_or_a_space(tiny, tmp_path, monkeypatch, form):
    calls = tmp_path / "calls"
    launcher = script(tmp_path / "my launcher", f'echo "$*" >> {calls}; exec "$@"')
    compiler = script(tmp_path / "my c++", f'exec "{launcher}" c++ "$@"')
    monkeypatch.setenv("CXX", form.format(launcher=str(launcher), compiler=compiler))
    loader.load(tiny.spec)
    assert "tiny.cpp" in calls.read_text() and "-shared" in calls.read_text()


@pytest.mark.skipif(not shutil.which("ccache"), reason="ccache is not on PATH")
def test_ccache_serves_a_second_build(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "ccache g++")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    for _ in range(2):
        loader.rebuild(tiny.spec)
    counts = subprocess.check_output(["ccache", "--print-stats"], text=True)
    assert re.search(r"_cache_hit\s+1", counts)


def test_read_only_home(tiny, tmp_path):
    # Nobody can make a folder under /proc, not even root.
    variables = {"HOME": "/proc/nobody", "XDG_CACHE_HOME": None, "ABNKIT_CACHE": None}
    assert tiny.builds(TMPDIR=tmp_path, **variables)
    assert not tiny.builds(TMPDIR=tmp_path, **variables)


def test_temporary_folder_that_others_can_write_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ABNKIT_CACHE", "/proc/nobody")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cache.writable_root().chmod(0o777)
    with pytest.raises(BuildError, match="Set ABNKIT_CACHE"):
        cache.writable_root()


def test_ninja_is_found_in_an_environment_that_is_not_activated(tiny, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("c++", "as", "ld", "which"):
        (tools / name).symlink_to(f"/usr/bin/{name}")
    assert tiny.builds(PATH=tools, CXX=None)


def test_failed_rebuild_keeps_the_library(tiny, monkeypatch):
    library = loader.rebuild(tiny.spec)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(BuildError, match="the build failed"):
        loader.rebuild(tiny.spec)
    assert tiny.library() == library


def test_clearing_the_cache_spares_other_files(tiny):
    (tiny.cache / tiny.spec.key).mkdir(parents=True)
    (tiny.cache / "abnkit_notes").mkdir()
    assert loader.clear_cache() == 1
    assert [path.name for path in tiny.cache.iterdir() if path.is_dir()] == ["abnkit_notes"]
