"""Checks the cuda runner against transformers, then measures it."""

import argparse
import os
import signal
import sys

_SECONDS = 465  # with the clearing up, within 8 minutes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "models", nargs="*", help="shapes that docs/dev/cuda.md lists, or models' folders (default: llama-3.1-8b)"
    )
    parser.add_argument("--smoke", action="store_true", help="a tiny run without a GPU, whose figures mean nothing")
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"Stopped after {_SECONDS} seconds. Name one model at a time."))
    signal.alarm(_SECONDS)
    if arguments.smoke:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so the imports come after this.

    from benchmarks.gpu.report import report

    report(arguments.models, arguments.smoke)


if __name__ == "__main__":
    main()
