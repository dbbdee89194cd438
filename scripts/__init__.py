"""The `postnorm` command. Each subcommand imports the library only when it runs, so that --help is quick.

No file here may share a name with a library (evaluate, inspect, trace): train.py also runs as a script, and this
directory then comes first on the import path.
"""

import argparse
import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NoReturn

from postnorm.errors import PostNormError

COMMAND_MODULES = {
    "demo": "demo",
    "train": "train",
    "translate": "translate",
    "evaluate": "evaluate_model",
    "trace": "trace_model",
    "inspect": "inspect_model",
    "export": "export",
    "convert": "convert",
}


class VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        from importlib.metadata import version  # slow to import, so only when it is needed

        print(version("postnorm"))
        parser.exit()


def run_and_exit(argv: Sequence[str] | None = None) -> NoReturn:
    """The entry point of a process. It skips the interpreter's teardown, which takes a second once torch is loaded."""

    def exit_without_teardown() -> None:
        if exit_code is not None:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            os._exit(exit_code)

    exit_code = None
    atexit.register(exit_without_teardown)  # before any library's handler, so it runs after them all
    exit_code = main(argv)
    sys.exit(exit_code)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="postnorm", description="Train and run the 2017 Transformer.")
    parser.add_argument("--version", action=VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", required=True)
    argv = sys.argv[1:] if argv is None else argv
    names = [argv[0]] if argv and argv[0] in COMMAND_MODULES else COMMAND_MODULES  # import only what is needed
    commands = {name: import_module(f".{COMMAND_MODULES[name]}", __name__) for name in names}
    for name, command in commands.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(
            subparsers.add_parser(name, help=summary, description=command.__doc__, allow_abbrev=False)
        )
    args, unknown = parser.parse_known_args(argv)
    args.settings = unknown
    if args.settings and args.command not in ("demo", "train"):
        parser.error(f"unrecognized arguments: {' '.join(args.settings)}")

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # files are read as UTF-8 whatever the locale, so they are written so too
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # or importing NumPy leaves threads spinning for 0.1 s
    try:
        with interrupt_on_termination():
            commands[args.command].run(args)
            sys.stdout.flush()  # a write error is then reported like any other
    except KeyboardInterrupt:
        print_error("Interrupted." + (" Run the same command to resume." if args.command in ("demo", "train") else ""))
        return 130
    except BrokenPipeError:  # the reader, such as head, has exited
        for stream in (sys.stdout, sys.stderr):  # the interpreter flushes them again at exit
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except (PostNormError, OSError) as error:
        print_error(f"postnorm {args.command}: {error}")
        return 1
    return 0


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that temporary files are removed. nohup's SIG_IGN is kept."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main_thread and hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def print_error(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr)
