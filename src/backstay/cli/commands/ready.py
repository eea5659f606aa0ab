import click

from backstay.cli import output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.runtime.agent import connect
from backstay.runtime.readiness import Readiness, readiness_by_name


@click.command("ready")
@click.option("--worker", metavar="NAME", help="The workers to ask about, if not BACKSTAY_WORKER or the host's name.")
@pass_invocation
def ready_command(cli: Invocation, worker: str | None) -> None:
    """Exit with 0 if this host's workers can take a turn, for a readiness probe.

    If none has connected yet, the code in this folder is judged instead.
    """
    with connect(cli.agent, url=cli.url, manifest=cli.manifest, name=worker, worker=False) as agent:
        found = readiness_by_name(agent.worker)
    cli.show(found, _render_readiness, ok=found.ready)


def _render_readiness(found: Readiness) -> None:
    output.line(f"Ready, under {', '.join(found.releases)}." if found.ready else f"Not ready: {found.reason}.")
