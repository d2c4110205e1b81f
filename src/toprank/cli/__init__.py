"""The command line. Commands are imported lazily, so that `toprank top` does not import Numba."""

from pkgutil import resolve_name

import click

from toprank.cli.groups import StrictGroup

COMMANDS = {
    "serve": "toprank.cli.serving:serve",
    "demo": "toprank.cli.demo:run_demo",
    "import": "toprank.cli.importing:import_scores",
    "export": "toprank.cli.exporting:export_ranking",
    "top": "toprank.cli.boards:show_top",
    "boards": "toprank.cli.boards:list_boards",
    "keys": "toprank.cli.keys:keys_group",
    "backup": "toprank.cli.backups:save_backup",
    "restore": "toprank.cli.backups:restore_backup",
    "verify": "toprank.cli.maintenance:verify_boards",
    "rebuild": "toprank.cli.maintenance:rebuild_index",
}


class LazyGroup(StrictGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None


@click.group(cls=LazyGroup, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="toprank")
def main() -> None:
    """A real-time leaderboard server."""
