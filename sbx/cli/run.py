"""`run`, `create` and `acp`: the flags of a new sandbox, and the questions on the way to it."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, Any

import typer
from msgspec.structs import replace
from typer.core import TyperOption

from sbx import api
from sbx.base.errors import CannotSyncError, NoKeyError, SbxError, UsageError
from sbx.base.text import counted, one_line
from sbx.base.units import show_size
from sbx.cli import flags, output, project, terminal
from sbx.cli.flags import Name, Result
from sbx.cli.programs import show_summary
from sbx.config.options import OPTION_FLAGS, Flag, Options
from sbx.lifecycle.operations import Ready

app = typer.Typer()

_CLONE = Flag("Short for --workspace clone.", name="--clone", kind=bool)


class WithPresets(flags.Command):
    """Reads the names of the presets only when its help is shown."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for each in self.params:
            if isinstance(each, TyperOption) and each.name == "preset":
                known = ", ".join(sorted(api.policy.preset_names()))
                each.help = f"{OPTION_FLAGS['preset'].help} Choose from {known}."
        super().format_help(ctx, formatter)


class WithPresetsAndTail(WithPresets, flags.WithTail):
    pass


def container_source(source: str | None, devcontainer: bool | None) -> str | None:
    if source and devcontainer:
        raise UsageError("--from contradicts --devcontainer", "keep one of the two")
    return os.path.abspath(source) if source and os.path.isfile(source) else source


def _options(clone: bool = False, **given: Any) -> Options:
    if clone and given.setdefault("workspace", "clone") != "clone":
        raise UsageError("--clone contradicts --workspace", "keep one of the two")
    options = Options(**given)
    if options.cpus is not None and options.cpus < 1:
        raise UsageError("a sandbox needs at least one CPU", "pass --cpus 1 or more")
    options.from_ = container_source(options.from_, options.devcontainer)
    options.env_file = [os.path.abspath(each) for each in options.env_file]
    return options


def with_options(command: Callable[..., Result], but: Collection[str] = ()) -> Callable[..., Result]:
    """Gives a command these flags in place of its parameter `options`, which receives what they say."""
    offered = {key: flag for key, flag in ({"clone": _CLONE} | OPTION_FLAGS).items() if key not in but}
    return flags.expand(command, "options", offered, _options)


def sign_in_on_host(agent: str, args: list[str]) -> None:
    with api.agents.log_in_on_host(agent) as sandbox:
        terminal.run(sandbox, api.agents.login_command(agent, args), terminal.on_terminal())
    output.notice(f"{agent} is signed in, for all your sandboxes. The token stays on the host.")


def sign_in_to_sandbox(sandbox: Ready, args: list[str]) -> None:
    agent = sandbox.agent
    assert agent
    output.notice(f"The token of {agent} will be stored inside the sandbox.")
    api.agents.begin_login(sandbox.id, agent)
    terminal.run(sandbox.id, api.agents.login_command(agent, args), terminal.on_terminal())
    api.agents.finish_login(sandbox.id, agent)
    output.notice(f'{agent} is signed in, in "{sandbox.name}" only.')
    if advice := api.agents.login_advice(agent):
        output.notice(advice)


def _choose(name: str | None, options: Options) -> tuple[str | None, Options]:
    """The word may name a sandbox instead of an agent."""
    if options.agent:
        name, agent = flags.split([options.agent], name, lambda word: word in api.agents.names())
        options = replace(options, agent=agent)
    return name, ask_about_project(name, options)


def ask_about_project(name: str | None, options: Options, always_new: bool = False) -> Options:
    """Offers to trust the project's sbx.toml, and to use its devcontainer."""
    if output.can_prompt() and api.project.awaiting_trust(name):
        project.offer_trust()
    if found := api.project.unused_devcontainer(name, options, always_new=always_new):
        if not output.can_prompt():
            output.notice(f"The project has {one_line(found)}. Pass --devcontainer to use it.")
        elif output.agrees(f"Build {found} in the sandbox, and run programs in it?"):
            options = replace(options, devcontainer=True)
    return options


def _make(make: Callable[..., Ready], options: Options) -> Ready:
    """An agent without a key is offered its own sign-in."""
    try:
        return with_workspace(make, options)
    except NoKeyError as error:
        if not output.can_prompt():
            raise
        output.notice(f"{error.message}.")
        if not output.agrees("Sign in with your subscription?", default=True):
            raise
        agent = error.agent
    if agent and api.agents.is_login_shared(agent):
        sign_in_on_host(agent, [])
        return with_workspace(make, options)
    sandbox = with_workspace(partial(make, sign_in=True), options)
    sign_in_to_sandbox(sandbox, [])
    return sandbox


def with_workspace(make: Callable[[Options], Ready], options: Options) -> Ready:
    """If the project cannot be synced, the user says what to do instead."""
    try:
        return make(options)
    except CannotSyncError as error:
        if not output.can_prompt():
            raise
        output.warn(error.message)
        output.notice("  mount  The sandbox works in your folder itself, ignored files and .git included.")
        output.notice("  clone  It works in a private copy, and `sbx pull` brings its work back.")
        if not (mode := output.choice("Mount, clone or stop? [m/c/S]", ("mount", "clone"))):
            raise SbxError("no sandbox was made", error.hint) from None
    return make(replace(options, workspace=mode))


def introduce(sandbox: Ready) -> None:
    if sandbox.new:
        size = f"{counted(sandbox.cpus, 'CPU')}, {show_size(sandbox.memory)} of memory"
        output.notice(f'Sandbox "{sandbox.name}" is ready, with {size} and its own Docker.')
        for line in api.listing.overview(sandbox.id):
            output.notice(f"  {line}")
        ports = [str(port) for port in api.ports.asked_for(sandbox.id)] if output.can_prompt() else []
        if ports and output.agrees(f"Publish port {', '.join(ports)} on localhost?"):
            for port in ports:
                try:
                    api.ports.publish(sandbox.id, [port])
                except SbxError as error:
                    output.warn(f"port {port} is not published: {error.message}; {error.hint}")


@app.command(cls=WithPresets, epilog="Example: sbx create claude --clone --memory 8G")
@with_options
def create(*, name: Name = None, options: Options) -> None:
    """Create the sandbox if it does not exist, and leave it running with nothing attached."""
    name, options = _choose(name, options)
    sandbox = _make(partial(api.lifecycle.ensure, name), options)
    introduce(sandbox)
    output.result(sandbox.name)


@app.command(cls=WithPresets, epilog="Example: sbx acp claude")
@with_options
def acp(*, name: Name = None, options: Options) -> int:
    """Run an agent in the sandbox for an editor, with the Agent Client Protocol on stdin and stdout."""
    sandbox = api.lifecycle.ensure(*_choose(name, options), for_editor=True)
    introduce(sandbox)
    assert sandbox.agent
    return api.agents.serve_editor(sandbox.id, sandbox.agent, sys.stdin.buffer, sys.stdout.buffer)


@app.command(cls=WithPresetsAndTail, epilog="Example: sbx run claude -- -p 'make the tests pass'")
@with_options
def run(
    context: typer.Context,
    *,
    name: Name = None,
    options: Options,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print its id.")
    ] = False,
    timeout: flags.Timeout = None,
    rm: Annotated[bool, typer.Option("--rm", help="Use a temporary sandbox, not the project's own.")] = False,
    purge: Annotated[
        bool, typer.Option("--purge", help="With --rm, delete it instead of moving it to the trash.")
    ] = False,
    yes: flags.Yes = False,
) -> int:
    """Run an agent, or the command after `--`, in this project's sandbox. The first run creates it."""
    args, limit = context.meta["tail"], flags.time_limit(timeout)
    name, options = _choose(name, options)
    with_agent = options.agent is not None or not args
    if rm and detach:
        raise UsageError(
            "--rm cannot be combined with --detach", "name it with -n, and `sbx rm` it afterwards"
        )
    if purge and not rm:
        raise UsageError("--purge needs --rm", "add --rm, or delete the sandbox later with `sbx rm --purge`")

    def run_in(sandbox: Ready) -> terminal.Outcome:
        introduce(sandbox)
        tty, command = detach or terminal.on_terminal(), api.programs.Command(args)
        if with_agent:
            command = api.programs.agent_command(sandbox.id, sandbox.agent or "shell", args, terminal=tty)
        command = replace(command, from_here=True, timeout=limit, is_run=True)
        return output.confirming(
            lambda confirmed: start(sandbox, replace(command, confirmed=confirmed), tty), yes
        )

    def start(sandbox: Ready, command: api.programs.Command, tty: bool) -> terminal.Outcome:
        if detach:
            output.result(terminal.start_detached(sandbox.id, command))
            return terminal.Outcome(0, still_running=True)
        may_return = tty and not (sandbox.new or args or limit or options.env)
        return run_attached(sandbox, command, tty, may_return)

    if not rm:
        return run_in(_make(partial(api.lifecycle.ensure, name, with_agent=with_agent), options)).status
    with contextlib.ExitStack() as owner:
        temporary = partial(api.lifecycle.temporary, name, with_agent=with_agent, purge=purge)
        sandbox = _make(lambda chosen, **how: owner.enter_context(temporary(chosen, **how)), options)
        outcome = None
        try:
            outcome = run_in(sandbox)
        finally:
            _dispose(sandbox, outcome, purge)
        return outcome.status


def _dispose(sandbox: Ready, outcome: terminal.Outcome | None, purge: bool) -> None:
    """After `--rm`, only a sandbox that is known to hold no work is removed."""
    if outcome is None and sandbox.workspace != "sync":
        why = "the run did not end normally, so it may hold work" if sandbox.workspace == "clone" else None
    elif outcome and outcome.still_running:
        why = "its program is still running"
    else:
        why = api.lifecycle.unsaved_work(sandbox.id)
    if why:
        api.lifecycle.keep(sandbox.id)
        output.warn(f'sandbox "{sandbox.name}" is kept: {why}. `sbx rm {sandbox.name}` removes it')
        return
    if api.lifecycle.remove(sandbox.id, force=True, purge=purge):
        output.notice(f'"{sandbox.name}" is in the trash. `sbx rm --undo {sandbox.name}` brings it back.')


def run_attached(
    sandbox: Ready, command: api.programs.Command, tty: bool, may_return: bool
) -> terminal.Outcome:
    since = time.time()
    waiting = [
        each
        for each in (api.programs.list_all(sandbox.id) if may_return else ())
        if each.label == command.label and each.terminal and not (each.attached or each.exit)
    ]
    if waiting:
        output.notice(f"Returning to the {command.label} that was left running.")
    outcome = terminal.attach(sandbox.id, waiting[-1]) if waiting else terminal.run(sandbox.id, command, tty)
    show_summary(sandbox.id, outcome, waiting[-1].started if waiting else since)
    return outcome
