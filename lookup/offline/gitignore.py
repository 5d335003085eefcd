"""Leaves out what git ignores, which is where a checkout keeps its secrets. Git itself is asked."""

import logging
import os
import subprocess
from pathlib import Path

from lookup.errors import LoadError

logger = logging.getLogger(__name__)

# A git hook runs with these set, and they would turn every question to its repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_NO_REPOSITORY = b"not a git repository (or any"


def without_ignored(folder: Path, files: list[Path]) -> list[Path]:
    """Of the `files` under `folder`, which may be in a checkout, and may hold others."""
    root = folder.resolve()
    places = {file: root / file.relative_to(folder) for file in files}
    folders = {parent for place in places.values() for parent in place.parents if parent.is_relative_to(root)}
    checkouts = {each for each in folders if _is_checkout(each)}
    if root not in checkouts and any(map(_is_checkout, root.parents)) and not _is_ignored(root):
        checkouts.add(root)  # A folder that is itself ignored was named on purpose.
    ignored = {path for checkout in checkouts for path in _ignored_under(checkout)}
    kept = [file for file, place in places.items() if ignored.isdisjoint([place, place.resolve(), *place.parents])]
    if left_out := len(files) - len(kept):
        logger.warning("Left out %d of the files in %s, because git ignores them.", left_out, folder)
    return kept


def _is_checkout(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _is_ignored(folder: Path) -> bool:
    return bool(_git(folder.parent, "check-ignore", f"./{folder.name}"))


def _ignored_under(folder: Path) -> list[Path]:
    """Files, and whole repositories."""
    names = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    return [folder / os.fsdecode(name) for name in names.split(b"\0") if name]


def _git(folder: Path, *arguments: str) -> bytes:
    """Where git can't answer, nothing is read: a guess could put a secret in a corpus that every client shares."""
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(command, capture_output=True, env={**environment, "LC_ALL": "C"}, check=False)
    except OSError as error:
        reason = f"git can't be run ({error.strerror})"
    else:
        if result.returncode in (0, 1) or _NO_REPOSITORY in result.stderr:  # 1 is check-ignore's "no".
            return result.stdout
        reason = result.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise LoadError(
        f"Can't ask git which files it ignores in the checkout {folder}: {reason}. "
        "Put that right, or build from a copy that `git archive` made."
    )
