"""`run` and `create`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from sbx.cli import flags, output
from sbx.cli.common import Name, Yes
from sbx.cli.sandbox_flags import with_options
from sbx.errors import UsageError

if TYPE_CHECKING:
    from sbx.cli.attending import Outcome
    from sbx.cli.setup.step import Plan
    from sbx.config.options import Options

app = typer.Typer()

_SHELL = "shell"


class _WithTail(TyperCommand):
    """Keeps what follows `--` apart, since the parser cannot tell it from an agent's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["tail"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


def _greet(plan: "Plan") -> None:
    from sbx.cli.setup.steps import STEPS
    from sbx.config.units import show_size

    sandbox = plan.sandbox
    if plan.new:
        size = f"{sandbox.cpus} CPU{'s' * (sandbox.cpus > 1)}, {show_size(sandbox.memory)} of memory"
        output.notice(f'Sandbox "{sandbox.name}" is ready, with {size} and its own Docker.')
        for line in (line for step in STEPS for line in step.greeting(sandbox)):
            output.notice(f"  {line}")


@app.command(epilog="Example: sbx create claude --clone --memory 8G")
@with_options
def create(*, name: Name = None, options: "Options", yes: Yes = False) -> None:
    """Make the sandbox if need be, and leave it running with nothing attached."""
    from sbx.cli import creation

    plan = creation.ensure(name, options, default_agent=True, yes=yes)
    _greet(plan)
    output.result(plan.sandbox.name)


@app.command(cls=_WithTail, epilog="Example: sbx run claude -- -p 'make the tests pass'")
@with_options
def run(
    context: typer.Context,
    *,
    name: Name = None,
    options: "Options",
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print its id.")
    ] = False,
    timeout: flags.Timeout = None,
    rm: Annotated[bool, typer.Option("--rm", help="Use a throwaway sandbox, not the project's own.")] = False,
    yes: Yes = False,
) -> int:
    """Run an agent, or the command after `--`, in this project's sandbox, which is made if need be."""
    from sbx.cli import creation

    args, limit = context.meta["tail"], flags.time_limit(timeout)
    with_agent = options.agent is not None or not args
    if rm and detach:
        raise UsageError(
            "--rm cannot be combined with --detach", "name it with -n, and `sbx rm` it afterwards"
        )
    if not rm:
        plan = creation.ensure(name, options, with_agent, yes)
        return _run(plan, args, with_agent, limit, detach).status

    from sbx.cli import removal
    from sbx.cli.setup.project import with_defaults
    from sbx.state.store import project_root

    root = project_root()
    label = name or f"{root.name[:40]}-tmp"
    with creation.passing(with_defaults(options, root), label, name is not None, with_agent, yes) as plan:
        sandbox = plan.sandbox
        why: str | None = "the run did not end normally, so it may hold work"
        try:
            outcome = _run(plan, args, with_agent, limit, detach)
            why = "its program is still running" if outcome.still_running else removal.unsaved_work(sandbox)
        except BaseException:
            if sandbox.workspace != "clone":
                why = None
            raise
        finally:
            if why:
                creation.keep(sandbox)
                output.warn(f'sandbox "{sandbox.name}" is kept: {why}. `sbx rm {sandbox.name}` removes it')
        return outcome.status


def _run(plan: "Plan", args: list[str], with_agent: bool, limit: float | None, detach: bool) -> "Outcome":
    from sbx.cli import attending, executing, programs
    from sbx.cli.setup.agents import launch
    from sbx.cli.setup.steps import STEPS

    _greet(plan)
    sandbox, since = plan.sandbox, time.time()
    terminal = detach or attending.on_terminal()
    label = (plan.agent or _SHELL) if with_agent else ""
    argv, env = launch(sandbox, label, args, terminal) if label else (args, {})
    request = executing.request_for(sandbox, argv, env, terminal) | {"label": label, "timeout": limit}
    if detach:
        output.result(attending.start_detached(sandbox, request))
        return attending.Outcome(0, still_running=True)
    fresh = plan.new or args or limit or plan.options.env or not terminal
    left = [] if fresh else [each for each in programs.programs_of(sandbox) if _awaits(each, label)]
    if left:
        output.notice(f"Returning to the {label} that was left running.")
        outcome = attending.attend(sandbox, "attach", {"id": left[-1]["id"]}, terminal)
    else:
        outcome = attending.attend(sandbox, "exec", request, terminal)
    if not outcome.still_running:
        for line in (line for step in STEPS for line in step.summary(sandbox, since)):
            output.notice(line)
    return outcome


def _awaits(program: dict[str, Any], label: str) -> bool:
    return program["label"] == label and program["terminal"] and not (program["attached"] or program["exit"])
