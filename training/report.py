"""Put runs on the same plots, with the settings in which they differ.

    python -m training.report runs/first runs/second --output compare.html

The runs may still be training.
"""

from pathlib import Path

from open_clap.atomic import writing_to
from open_clap.commands.parser import Parser
from open_clap.errors import InputError
from training.command import run_command


def main() -> dict[str, object]:
    parser = Parser(prog="python -m training.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    parser.add_argument("--output", type=Path, default=Path("compare.html"), help="[compare.html]")
    flags = parser.parse_args()
    output = flags.output.expanduser()
    # The suffix also keeps a slip of the hand from overwriting something else.
    if output.suffix != ".html":
        raise InputError(f"--output must be a file whose name ends in .html, got {output}")
    from training.checkpoint.folder import RunFolder
    from training.reporting.page import write_report

    with writing_to(output.parent):
        write_report([RunFolder(path.expanduser()) for path in flags.runs], output)
    return {"output": str(output), "num_runs": len(flags.runs)}


if __name__ == "__main__":
    run_command(main)
