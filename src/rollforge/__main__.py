"""The entry point of the `rollforge` command and of `python -m rollforge`."""

import sys


def run_cli() -> int:
    """Run the command line and return its exit code. Ctrl-C during the imports gives no traceback."""
    try:
        if sys.platform == "linux" and sys.argv[1:2] in (["train"], ["eval"], ["score"]):
            from rollforge.cli.supervisor import fork_supervised_process

            if (exit_code := fork_supervised_process()) is not None:
                return exit_code
        from rollforge.cli.main import main

        return main()
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(run_cli())
