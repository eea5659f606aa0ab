"""Has a released Backstay live through an incident on each database, and freezes what it stored and printed.

    python -m tests.promises.record PYTHON_OF_THAT_VERSION tests/promises/v0_2_0

Run it once for each release, and never again for an older one.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.promises.cluster import Cluster
from tests.support.postgres import PostgresServer

VIEWS = [
    "release list",
    "release show r1",
    "release show r2",
    "policy show",
    "effects",
    "runs list",
    "state list",
    "state show done",
    "state show night",
    "bridge list",
    "items list",
    "items list --closed",
    "token list",
    "eval compare r1 r2",
    "ledger verify",
]
MORE_TOOLS = """
  notify: {python: "cluster:notify", owner: support}
  page: {python: "cluster:notify", approval: true}
"""
UNDER_R1 = """
with agent.run("done", tenant="acme") as run:
    run.call("launch_rerun_job", {"case_ids": ["c-1"]})
    run.save({"done": 1})
with agent.run("private") as run:
    run.call("notify", {"text": "a customer's address"})
"""
UNDER_R2 = """
with agent.run("night") as run:
    for case in ("c-2", "c-3"):
        run.call("launch_rerun_job", {"case_ids": [case]})
    for text in ("Grüße", "closed by hand"):
        run.call("notify", {"text": text})
    run.save({"finished": ["c-2", "c-3"]})
"""
AFTER_THE_ROLLBACK = """
agent.submit("queued", {"suite": "smoke"})
for name in ("lost", "asks", "approved"):
    with contextlib.suppress(backstay.OutcomeError), agent.run(name) as run:
        run.call("notify", {"text": name})
        run.call(*(("launch_rerun_job", {"case_ids": [name]}) if name == "lost" else ("page", {"text": name})))
"""
AFTER_THE_BACKUP = """
with agent.run("late") as run:
    run.call("launch_rerun_job", {"case_ids": ["c-4"]})
"""


def live(python, folder, kept, environment):
    def run(*words):
        done = subprocess.run([python, *words], cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (words, done.stdout, done.stderr)
        return done.stdout

    def backstay(words):
        return json.loads(run("-m", "backstay", *words.split(), "--json"))

    def work(code):
        run("-c", f"import backstay, contextlib\nagent = backstay.connect()\n{code}\nagent.close()")

    def create(release, prompt, contract):
        (folder / "system.md").write_text(prompt)
        (folder / "backstay.yaml").write_text(f"{manifest}contract: {contract}\n")
        backstay("release create --reason a-change")
        backstay(f"eval import {release} eval.xml --attest")

    def effect(run_id, position):
        return backstay(f"effects --run {run_id}")[position]["id"]

    manifest = (folder / "backstay.yaml").read_text().replace("\nfiles:", f"{MORE_TOOLS}files:")
    (folder / "eval.xml").write_text("<testsuite name='smoke'><testcase name='flaky case'/></testsuite>")

    backstay("policy set policy.yaml")
    create("r1", "Re-run the flaky cases.", "{state: {schema: {required: [done]}}}")
    backstay("promote r1 --waive probe --reason no-probes")
    work(UNDER_R1)
    backstay("ledger erase --run private --reason asked-to")
    create("r2", "Re-run every case.", "{state: {writes: 2, reads: [1, 2]}}")
    backstay("promote r2 --waive probe --reason no-probes")
    work(UNDER_R2)
    backstay("bridge add convert:down --from r2 --to r1")
    backstay("rollback --reason too-many-jobs")
    backstay(f"compensate {effect('night', 0)} {effect('night', 2)} {effect('night', 3)} --yes")
    backstay(f"items close {effect('night', 3)} --reason sent-a-correction")
    work(AFTER_THE_ROLLBACK)
    backstay(f"approve {effect('approved', 1)}")
    create("r3", "Re-run the flaky cases, politely.", "{state: {reads: [1, 2]}}")
    backstay("promote r3 --to canary --tenant beta --waive probe --reason no-probes")
    token = backstay("token create --role viewer --name dashboard")["token"]
    backstay(f"backup {kept / 'backup.db'}")
    work(AFTER_THE_BACKUP)

    (kept / "export.jsonl").write_text(run("-m", "backstay", "ledger", "export"))
    printed = {view: backstay(view) for view in (*VIEWS, f"why {effect('night', 0)}", f"why {effect('lost', 1)}")}
    (kept / "printed.json").write_text(json.dumps({"token": token, "views": printed}, indent=1))


def record(python, frozen, postgres):
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        folder, kept = shutil.copytree(frozen / "eval_ops", Path(scratch, "agent")), Path(scratch, "kept")
        kept.mkdir()
        url = postgres.new_database() if postgres else str(kept / "store.db")
        names = {"BACKSTAY_URL": url, "BACKSTAY_ACTOR": "operator", "BACKSTAY_WORKER": "worker-1"}
        live(python, folder, kept, os.environ | cluster.environment | names)
        if postgres:
            dump = subprocess.check_output([postgres.bin / "pg_dump", "--inserts", "--no-owner", url], text=True)
            # Lines that start with a backslash are for psql.
            (kept / "store.sql").write_text("".join(line for line in dump.splitlines(True) if line[0] != "\\"))
        with tarfile.open(frozen / f"{'postgres' if postgres else 'sqlite'}.tar.xz", "x:xz") as archive:
            for path in sorted(kept.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    server = PostgresServer()
    try:
        for database in (None, server):
            record(sys.argv[1], Path(sys.argv[2]), database)
    finally:
        server.close()
