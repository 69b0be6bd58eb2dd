"""The `inductor-ext` command."""

import argparse

from . import _run, _settings

_RUN = """Run a Python script so that plain torch.compile uses inductor_ext, in the processes that it starts too.
The report is printed at exit. The INDUCTOR_EXT_* environment variables hold the settings.

examples:
  inductor-ext run train.py --epochs 3
  inductor-ext run torchrun --nproc-per-node 8 train.py
  inductor-ext run -m package.train
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="inductor-ext")
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        help="run a script with the backend installed",
        usage="%(prog)s [-m] script [argument ...]",
        description=_RUN,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a file or a launcher, and its arguments")
    given = parser.parse_args()
    words = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not words:
        run.error("name a script to run")
    try:
        _settings.resolve()
    except ValueError as error:
        run.error(str(error))
    if given.module:
        _run.become_python(["-m", *words])
    if (script := _run.find_script(words[0])) is None:
        run.error(f"{words[0]!r} is neither a file nor a Python script on the PATH")
    _run.become_python([script, *words[1:]])


if __name__ == "__main__":
    main()
