"""The entry point: which commands there are, and how an error becomes an exit status."""

import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

import trainkit
from trainkit.base.console import escape_controls
from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import exit_fast, prepare_streams, tune_allocator
from trainkit.cli import chat, federate, learn, manage, output, serve, study, train, use

GROUPS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "Train": {
        "init": train.init,
        "prepare": train.prepare,
        "run": train.run,
        "resume": train.resume,
        "refit": train.refit,
    },
    "Use a model": {
        "eval": use.evaluate,
        "predict": use.predict,
        "sample": use.sample,
        "chat": chat.chat,
        "serve": serve.app,
        "export": use.export,
        "learn": learn.learn,
    },
    "Search and compare": {"sweep": study.sweep, "compare": study.compare, "reproduce": study.reproduce},
    "Federated training": {"job": federate.job_app, "volunteer": federate.volunteer, "aggregate": federate.aggregate},
    "Manage runs": {
        "ls": manage.ls,
        "show": manage.show,
        "pause": manage.pause,
        "verify": manage.verify,
        "rollback": manage.rollback,
        "rm": manage.rm,
    },
}


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The arguments as they are written here. Some versions of typer put more brackets around each."""
        arguments = [one for one in self.params if one.param_type_name == "argument"]
        return ["[OPTIONS]", *(one.metavar or str(one.name).upper() for one in arguments)]


app = typer.Typer(
    help="Train and fine-tune small models from one YAML file, in a run that cannot be lost.\n\n"
    "Start with: trainkit init && trainkit run configs/char_lm.yaml",
    cls=_Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help pages take as long to import as all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _group in GROUPS.values():
    for _name, _command in _group.items():
        if isinstance(_command, typer.Typer):
            app.add_typer(_command, name=_name)
        else:
            app.command(_name)(_command)
for _entry in (*app.registered_commands, *serve.app.registered_commands, *federate.job_app.registered_commands):
    _entry.cls = _Command
    _entry.short_help = _entry.callback and _entry.callback.__doc__  # in full; the command list would truncate it


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trainkit {trainkit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def execute(arguments: list[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        app(arguments, prog_name="trainkit")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except (TrainkitError, OSError) as error:
        print("error:", escape_controls(explain(error), keep="\n\t"), file=sys.stderr)
        if "--json" in arguments:
            result = getattr(error, "result", None)
            output.print_json((result.to_dict() if result else {}) | {"error": explain(error)})
        return getattr(error, "exit_status", 1)
    return 0


def main() -> NoReturn:
    prepare_streams()
    tune_allocator()
    exit_fast(execute(sys.argv[1:]))
