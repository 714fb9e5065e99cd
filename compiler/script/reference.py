"""Writes docs/commands.md from the table of commands: `make docs`."""

import sys
from collections.abc import Iterator

from qc.compiler.script.command import Command, Status
from qc.compiler.script.table import COMMANDS

_INTRODUCTION = """\
# Script commands

Generated from the compiler's table of commands by `make docs`. [Model scripts](scripts.md) has the syntax and what
the commands mean in detail. Arguments may be given by position, in the order shown; those in bold are required."""


def reference_page() -> str:
    by_status = {status: [c for c in COMMANDS.values() if c.status is status] for status in Status}
    sections = [_INTRODUCTION, *("\n".join(_section(command)) for command in by_status[Status.CARRIED_OUT])]
    for status, heading, meaning in (
        (
            Status.NOT_OFFERED,
            "Not offered",
            "These warn by name and have no effect, unless their policy is `disabled`.",
        ),
        (
            Status.SKIPPED,
            "Skipped",
            "These concern only Hailo's chip or tools. One note lists them; their arguments are not checked.",
        ),
    ):
        sections.append(f"## {heading}\n\n{meaning}\n\n" + "\n".join(f"- `{c.title}`" for c in by_status[status]))
    return "\n\n".join(sections) + "\n"


def _section(command: Command) -> Iterator[str]:
    yield from (f"## `{command.title}`", "", command.doc, "", "| Argument | Values | Meaning |", "|---|---|---|")
    for index, parameter in enumerate(command.parameters):
        if parameter.status is Status.CARRIED_OUT:
            name = f"**`{parameter.name}`**" if parameter.required else f"`{parameter.name}`"
            optional = " May be left out by position." if command.first_is_optional and not index else ""
            yield f"| {name} | {parameter.type.description} | {parameter.doc}{optional} |"
    for status in (Status.SKIPPED, Status.NOT_OFFERED):
        if names := [f"`{parameter.name}`" for parameter in command.parameters if parameter.status is status]:
            yield from ("", f"{status.value.capitalize()}: {', '.join(names)}.")


if __name__ == "__main__":
    sys.stdout.buffer.write(reference_page().encode())
