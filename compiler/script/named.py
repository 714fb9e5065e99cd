"""Lists the files that a script names."""

from collections.abc import Iterator
from pathlib import Path

from qc.compiler.script.command import Call
from qc.compiler.script.parse import Source, parse
from qc.compiler.script.table import COMMANDS
from qc.compiler.script.values import PATH
from qc.runtime.reporter import Reporter


def named_files(source: Source) -> Iterator[tuple[Path, bool]]:
    """Each path, and whether it is relative to the script. A string without a keyword counts if it could be one."""
    folder = Path(source.file).parent
    for statement in parse(source):
        commands = [command for command in COMMANDS.values() if command.name == statement.callee]
        keywords = {each.name for command in commands for each in command.parameters if each.type is PATH}
        for argument in statement.arguments if keywords else ():
            value = argument.value
            if value.form == "string" and value.text and (argument.keyword is None or argument.keyword in keywords):
                call = Call(source.span(value.token), (), {"": value.text}, {}, folder, Reporter(), True)
                if path := call.path(""):
                    yield path, not (value.text.startswith("~") or Path(value.text).is_absolute())
