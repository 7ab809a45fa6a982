"""Stores built libraries, so that another process sees a whole library or none."""

import hashlib
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from abnkit.jit.errors import BuildError

_ENTRY_NAME = re.compile(r"abnkit_\w+-[0-9a-f]{16}")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@dataclass(frozen=True)
class Entry:
    """The folder for one cache key."""

    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "build.log"

    @property
    def lock(self) -> Path:
        # The lock is beside the folder, so that its holder can remove the folder.
        return self.folder.with_name(self.folder.name + ".lock")

    def failure(self, fingerprint: str) -> Path:
        """Returns the log of a failed build. Machines with other tools may share the cache."""
        return self.folder / f"failed-{fingerprint}.log"

    def library(self) -> Path | None:
        """Returns the library if it is whole. Loading a truncated one would crash."""
        with suppress(OSError):
            for path in self.folder.glob("*.so"):
                if path.stem == _digest(path):
                    return path
        return None

    def publish(self, built: Path) -> Path:
        """Moves a library in with one rename. Its name is its checksum."""
        published = built.replace(self.folder / f"{_digest(built)}.so")
        for other in (*self.folder.glob("*.so"), *self.folder.glob("failed-*.log")):
            if other != published:
                other.unlink(missing_ok=True)
        return published

    def remove(self) -> None:
        shutil.rmtree(self.folder)


def _preferred_root() -> Path:
    if chosen := os.environ.get("ABNKIT_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(base), "abnkit")


def _is_writable(root: Path, mode: int = 0o777) -> bool:
    try:
        root.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        return False
    return True


def writable_root() -> Path:
    """Returns the cache folder, or a private temporary one if that cannot be written."""
    preferred = _preferred_root()
    if _is_writable(preferred):
        return preferred
    with suppress(OSError, AttributeError):
        spare = Path(tempfile.gettempdir(), f"abnkit-{os.getuid()}")
        # Code is loaded from here, so nobody else may be able to write to it.
        if _is_writable(spare, 0o700):
            status = spare.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022:
                return spare
    raise BuildError(
        f"neither {preferred} nor a private temporary folder can be written. "
        "Set ABNKIT_CACHE to a folder that can"
    )


def entry_for(key: str) -> Entry:
    """Returns the entry that holds the library for `key`, or else one where it can be built."""
    preferred = Entry(_preferred_root() / key)
    return preferred if preferred.library() else Entry(writable_root() / key)


def entries() -> list[Entry]:
    """Lists abnkit's own folders in the cache, which may hold other things too."""
    folders = sorted(writable_root().iterdir())
    return [Entry(path) for path in folders if _ENTRY_NAME.fullmatch(path.name) and path.is_dir()]
