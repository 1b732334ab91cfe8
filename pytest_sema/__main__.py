"""`python -m pytest_sema init KIND`: copy a starter store into the user's project."""

import argparse
import re
import shlex
from pathlib import Path

_STARTER_DIRECTORY = Path(__file__).parent / "starters"
_DECLARATIONS = "sema.d.ts"


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pytest_sema")
    command = parser.add_subparsers(required=True).add_parser(
        "init", help="write a correct in-memory store to start from"
    )
    command.add_argument("kind", choices=sorted(p.stem for p in _STARTER_DIRECTORY.glob("*.py")))
    command.add_argument(
        "--typescript", action="store_true", help=f"write TypeScript and {_DECLARATIONS}"
    )
    command.add_argument("--output-directory", type=Path, default=Path(), metavar="DIRECTORY")
    return parser


def _copy_files(names: list[str], output_directory: Path) -> None:
    """Raises `FileExistsError`, before any write, if a file exists with different contents."""
    contents = {output_directory / name: (_STARTER_DIRECTORY / name).read_bytes() for name in names}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise FileExistsError(
                f"{path} exists with different contents: move it, or pass --output-directory"
            )
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)
        print(f"wrote {path}")


def run_command(arguments: list[str] | None = None) -> None:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    starter = f"{options.kind}.{'ts' if options.typescript else 'py'}"
    try:
        _copy_files([starter, *[_DECLARATIONS] * options.typescript], options.output_directory)
    except OSError as error:
        parser.error(str(error))
    path = options.output_directory / starter
    [option] = re.findall(r"--sema-store=(?:\w+=)?", path.read_text(encoding="utf-8"))
    print(f"check it with: pytest {shlex.quote(f'{option}{path}:Store')}")


if __name__ == "__main__":
    run_command()
