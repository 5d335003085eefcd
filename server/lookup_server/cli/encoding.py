"""The `--encoding` flag of the commands that read users' text files."""

from typing import Annotated

import typer

from lookup import LoadError


def _known(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise LoadError(f"--encoding takes a name such as cp1252, shift_jis or utf-16-le, not {name!r}.") from None
    return name


Encoding = Annotated[str, typer.Option(callback=_known, help="Of the files that have no BOM, such as cp1252.")]
