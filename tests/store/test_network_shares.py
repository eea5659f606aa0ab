"""A new SQLite store is not made where its locks don't work."""

import pytest

from backstay import store
from backstay.core.errors import InvalidInput


def test_a_new_store_is_refused_on_a_share_and_an_existing_one_still_opens(tmp_path, monkeypatch):
    share = tmp_path / "team share"
    store.open_store(str(share / "old.db")).close()
    listed = str(share).replace(" ", "\\040")
    (tmp_path / "mounts").write_text(f"a / ext4 rw 0 0\nb:/x {listed} nfs4 rw 0 0\nc {listed}/local xfs rw 0 0\n")
    monkeypatch.setattr(store, "_MOUNTS", tmp_path / "mounts")

    with pytest.raises(InvalidInput, match=r"network share \(nfs4\)"):
        store.open_store(str(share / "agent/new.db"))

    assert not (share / "agent").exists()
    for path in ("old.db", "local/new.db"):
        store.open_store(str(share / path)).close()
