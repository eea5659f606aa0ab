"""Running a release's readers, in the worker, on records that another release wrote."""

from backstay.core.runs import Unchecked
from backstay.core.stored import format_of
from backstay.engine.readers import rejection, unreadable
from backstay.runtime.worker import Worker


def accept_records(worker: Worker, unchecked: Unchecked) -> tuple[str, ...]:
    """Their stamps, or `Refused` if a reader rejects one."""
    spec = worker.served(unchecked.release).release.spec
    for record in unchecked.records:
        reader = worker.attester.loader.contract_function(spec, format_of(spec, record.kind).reader or "")
        if problem := rejection(reader, record.body, unchecked.release):
            raise unreadable(record, unchecked.release, problem)
    return tuple(record.stamp for record in unchecked.records)
