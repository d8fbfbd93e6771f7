"""`run`, `create`, `acp`, `profile`, `login` and `logout`: starting agents, and the questions on the way."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from sbx import api
from sbx.base.errors import CannotSyncError, NoKeyError, SbxError, UsageError
from sbx.base.text import counted, one_line
from sbx.base.values import Flag, show_size
from sbx.cli import config, flags, output, terminal
from sbx.cli.flags import Json, Many, Name, Word, add_group
from sbx.cli.programs import show_summary
from sbx.config.options import OPTION_FLAGS, Options
from sbx.lifecycle.operations import Ready
from sbx.sandbox import remotes

app = typer.Typer()

_CLONE = Flag("Short for --workspace clone.", name="--clone", kind=bool)


def options_of(clone: bool = False, **given: Any) -> Options:
    if clone and given.setdefault("workspace", "clone") != "clone":
        raise UsageError("--clone contradicts --workspace", "keep one of the two")
    options = Options(**given)
    if options.cpus is not None and options.cpus < 1:
        raise UsageError("a sandbox needs at least one CPU", "pass --cpus 1 or more")
    if options.from_ and options.devcontainer:
        raise UsageError("--from contradicts --devcontainer", "keep one of the two")
    if options.from_ and os.path.isfile(options.from_):
        options.from_ = os.path.abspath(options.from_)
    options.env_file = [os.path.abspath(each) for each in options.env_file]
    return options


def option_flags(but: Collection[str] = ()) -> flags.Fields:
    offered = {key: flag for key, flag in ({"clone": _CLONE} | OPTION_FLAGS).items() if key not in but}
    return flags.Fields(offered, options_of)


AllOptions = Annotated[Options, option_flags()]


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
    if advice := api.agents.login_of(agent).advice:
        output.notice(advice)


def _choose(name: str | None, options: Options, always_new: bool = False) -> tuple[str | None, Options]:
    """The word may name a sandbox instead of an agent."""
    if options.agent:
        name, options.agent = flags.split([options.agent], name, lambda word: word in api.agents.names())
    return name, ask_about_project(name, options, always_new)


def ask_about_project(name: str | None, options: Options, always_new: bool = False) -> Options:
    """Offers to trust the project's sbx.toml, and to use its devcontainer."""
    if output.can_prompt() and api.project.awaiting_trust(name):
        config.offer_trust()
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


@app.command(epilog="Example: sbx create claude --clone --memory 8G")
def create(*, name: Name = None, options: AllOptions) -> None:
    """Create the sandbox if it does not exist, and leave it running with nothing attached."""
    name, options = _choose(name, options)
    sandbox = _make(partial(api.lifecycle.ensure, name), options)
    introduce(sandbox)
    output.result(sandbox.name)


@app.command(epilog="Example: sbx acp claude")
def acp(*, name: Name = None, options: AllOptions) -> int:
    """Run an agent in the sandbox for an editor, with the Agent Client Protocol on stdin and stdout."""
    sandbox = api.lifecycle.ensure(*_choose(name, options), for_editor=True)
    introduce(sandbox)
    assert sandbox.agent
    return api.agents.serve_editor(sandbox.id, sandbox.agent, sys.stdin.buffer, sys.stdout.buffer)


@app.command(cls=flags.WithTail, epilog="Example: sbx run claude -- -p 'make the tests pass'")
def run(
    context: typer.Context,
    *,
    name: Name = None,
    options: AllOptions,
    detach: Annotated[bool, Flag("Leave it running, and print its id.", short="-d")] = False,
    timeout: flags.Timeout = None,
    rm: Annotated[bool, Flag("Use a temporary sandbox, not the project's own.")] = False,
    purge: Annotated[bool, Flag("With --rm, delete it instead of moving it to the trash.")] = False,
    task: Annotated[str | None, Flag("Work in this task, which is made if it is new.", "TASK")] = None,
    yes: flags.Yes = False,
) -> int:
    """Run an agent, or the command after `--`, in this project's sandbox. The first run creates it."""
    args, limit = context.meta["tail"], float(timeout or 0) or None
    if task is not None and (name or rm):
        raise UsageError(
            f"--task contradicts {'--rm' if rm else '--name'}", "a task has a sandbox of its own"
        )
    name, options = _choose(name, options, always_new=task is not None and task not in api.tasks.names())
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
        return output.confirming(partial(start, sandbox, command, tty), yes)

    def start(sandbox: Ready, command: api.programs.Command, tty: bool, confirmed: bool) -> terminal.Outcome:
        command = replace(command, confirmed=confirmed)
        if detach:
            output.result(terminal.start_detached(sandbox.id, command))
            return terminal.Outcome(0, still_running=True)
        may_return = tty and not (sandbox.new or args or limit or options.env)
        return run_attached(sandbox, command, tty, may_return)

    if task is not None:
        found = api.tasks.ensure(task, options, with_agent=with_agent)
        with remotes.using(found.host):
            make = partial(api.lifecycle.ensure, found.sandbox_id, with_agent=with_agent)
            return run_in(_make(make, options)).status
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
    elif api.lifecycle.remove(sandbox.id, force=True, purge=purge):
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


group = add_group(app, "profile", "List, show and update agents.", "sbx profile ls")


@group.command("ls", epilog="Example: sbx profile ls")
def list_profiles(as_json: Json = False) -> None:
    """List the agents, with their versions and the secrets that they can use."""
    headings = ("NAME", "VERSION", "INSTALLED", "KEY", "FROM", "DESCRIPTION")
    output.listing(api.agents.list_all(), as_json, headings, _row)


def _row(agent: "api.agents.AgentInfo") -> tuple[object, ...]:
    installed, keys = "yes" if agent.installed else "no", ",".join(agent.keys) or None
    return agent.name, agent.version, installed, keys, agent.source, agent.description


@group.command(epilog="Example: sbx profile show claude")
def show(
    name: Annotated[str, Word("AGENT", "The profile.")],
    as_json: Json = False,
) -> None:
    """Print a profile's TOML. To make your own, copy it to the `agents` folder beside config.toml."""
    agent, (profile, text) = api.agents.info(name), api.agents.read_profile(name)
    if as_json:
        output.as_json(output.fields(agent) | {"profile": profile})
        return
    output.notice(f"# {agent.path}")
    if profile.install and profile.install.version != agent.version:
        output.notice(f"# `sbx profile update` chose version {agent.version}")
    output.result(text.rstrip("\n"))


@group.command(epilog="Example: sbx profile update claude")
def update(
    agents: Annotated[Many, Word("AGENT", "By default, all that are installed.")] = None,
    to: Annotated[str | None, Flag("This version, not the newest.", "VERSION")] = None,
    reset: Annotated[bool, Flag("Go back to the version in the profile.")] = False,
) -> None:
    """Install, test and pin the newest version of agents. A sandbox gets it at its next `sbx run AGENT`."""
    for each in api.agents.update(agents or [], to=to, reset=reset):
        change = f"stays at {each.after}" if each.after == each.before else f"{each.before} -> {each.after}"
        output.result(f"{each.name} {change}")


Agent = Annotated[str, Word("AGENT", "Such as claude or codex.")]


@app.command(cls=flags.WithTail, epilog="Example: sbx login codex")
def login(context: typer.Context, agent: Agent, name: Name = None) -> None:
    """Sign an agent in with your subscription.

    If the vendor allows it, the login is kept on the host for all sandboxes. Otherwise the agent signs in
    inside this project's sandbox. Arguments after -- go to the agent's sign-in.
    """
    if api.agents.is_login_shared(agent):
        sign_in_on_host(agent, context.meta["tail"])
        return
    options = ask_about_project(name, Options(agent=agent))
    sandbox = with_workspace(partial(api.lifecycle.ensure, name, sign_in=True), options)
    introduce(sandbox)
    sign_in_to_sandbox(sandbox, context.meta["tail"])


@app.command(epilog="Example: sbx logout codex")
def logout(agent: Agent) -> None:
    """Sign an agent out of all sandboxes."""
    api.agents.sign_out(agent)
    output.notice(f"{agent} is signed out.")
