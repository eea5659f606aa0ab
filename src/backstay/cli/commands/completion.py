import click
from click.shell_completion import get_completion_class

from backstay.cli import output
from backstay.cli.shell import Invocation, pass_invocation


@click.command("completion")
@click.argument("name", type=click.Choice(["bash", "zsh", "fish"]))
@pass_invocation
def completion_command(cli: Invocation, name: str) -> None:
    """Print the script that makes Tab complete commands, options and ids.

    \b
    In ~/.bashrc:    eval "$(backstay completion bash)"
    In ~/.zshrc:     eval "$(backstay completion zsh)"
    In config.fish:  backstay completion fish | source
    """
    completer = get_completion_class(name)
    assert completer is not None
    script = completer(cli.context.find_root().command, {}, "backstay", "_BACKSTAY_COMPLETE").source()
    cli.show({"script": script}, lambda _: output.verbatim(script))
