"""The base class of command groups."""

from collections import Counter

import click


class StrictGroup(click.Group):
    """Rejects a repeated single-valued option of a subcommand, where click would keep the last value."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            # Use `resilient_parsing`, so that the command's own parser reports all other usage errors.
            context = click.Context(command, ctx, name, resilient_parsing=True)
            _, _, occurrences = command.make_parser(context).parse_args(list(arguments))
            for option, count in Counter(occurrences).items():
                if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                    raise click.UsageError(
                        f"{option.opts[0]} takes one value, but is given more than once", context
                    )
        return name, command, arguments
