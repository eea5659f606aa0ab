"""A throwaway store in which one release is active, under the id that it has in the real one."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from backstay.core.policy import Policy
from backstay.core.release import Bundle, Release
from backstay.core.snapshot import Stage
from backstay.store import Store, agents, open_store, releases


@contextmanager
def scratch_store(path: Path, release: Release, bundle: Bundle, policy: Policy) -> Iterator[Store]:
    """Creates a SQLite store at `path`, with this release active under this policy."""
    with closing(open_store(str(path))) as store:
        with store.write(release.spec.agent, release.creator) as tx:
            epoch = agents.raise_epoch(tx)
            releases.insert(tx, bundle, release.digest, None, release.reason)
            tx.execute("UPDATE releases SET id = :id WHERE agent = :agent", id=release.id)
            releases.update(tx, release.id, stage=Stage.ACTIVE, live_since=epoch, activated_at_epoch=epoch)
            agents.set_scratch_policy(tx, policy)
        yield store
