"""A worker asks the provider about an unknown effect that stands in a call's way."""

from functools import partial

from backstay.control.effects import ask_providers
from backstay.core.calls import Unsettled
from backstay.engine.current import SENDING, Sending
from backstay.engine.reconcile import cannot_ask, finding_from, record_finding
from backstay.runtime.invoking import Invoker
from backstay.runtime.worker import Worker


async def reconcile(worker: Worker, io: Invoker, unknown: Unsettled) -> None:
    effect = unknown.effect
    served = await io.blocking(worker.served, effect.release)
    release = served.release
    if cannot_ask(release.spec, effect):
        return
    if release.id not in worker.serves:
        # Only the code that made an effect knows how to find it.
        await io.blocking(lambda: list(ask_providers(worker.backend, [unknown])))
        return
    reconciler = worker.attester.loader.tool(release.spec, effect.tool).reconciler
    assert reconciler is not None
    token = SENDING.set(Sending(release.spec, lambda: effect))
    ending = await io.invoke(partial(reconciler, effect), False, release.spec.timeout_of(effect.tool))
    SENDING.reset(token)
    if ending.error and not isinstance(ending.error, Exception):
        raise ending.error
    await io.blocking(
        worker.backend.call, record_finding, unknown, finding_from(served.secrets, ending.value, ending.error)
    )
