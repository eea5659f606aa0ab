import sys

from backstay.core.release import Spec, Tool
from backstay.evidence.validation import schema_findings
from tests.support.project import schema


def parts(project, release, status=0):
    return {check["name"]: check for check in project.json("validate", release, status=status)["checks"]}


def test_each_fault_is_named_in_its_own_part(project, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", "hunter2-hunter2")
    project.write("broken.py", "import os\nraise ValueError(os.environ['CLUSTER_TOKEN'])\ndef undo(effect): ...")
    tool = {"compensate": "broken:undo", "credentials": {"CLUSTER_TOKEN": []}}
    tool["schema"] = schema({"size": {"type": "integer", "minimum": 1, "default": 0}}, [])
    release = project.create(
        "word " * 500,
        launch=tool,
        model={"id": "openai/gpt-4o-2024-08-06", "context_window": 1000},
        sampling={"max_tokens": 600},
        runtime={"python": "3.4", "check": [sys.executable, "-c", "raise SystemExit('unknown key: turbo')"]},
    )

    found = parts(project, release, status=1)

    assert [name for name, part in found.items() if part["status"] == "failed"] == [
        "schemas",
        "code",
        "context",
        "runtime",
    ]
    assert "default of size" in found["schemas"]["detail"]
    assert "importing broken raised ValueError: [redacted CLUSTER_TOKEN]" in found["code"]["detail"]
    assert "exceed the window of 1,000" in found["context"]["detail"]
    assert "needs Python 3.4" in found["runtime"]["detail"]
    assert "unknown key: turbo" in found["runtime"]["detail"]
    assert "hunter2" not in str(project.sql("SELECT summary, detail FROM evidence"))
    assert project.json("release", "show", release)["evidence"][0]["summary"]["passed"] is False


def test_it_loads_the_stored_code_with_no_real_key_and_no_real_store(project):
    project.write("eager.py", "import os, backstay\nos.environ['PAY_KEY']\nbackstay.connect()\ndef pay(to): ...")
    pay = {"python": "eager:pay", "schema": schema(), "credentials": {"PAY_KEY": []}}
    release = project.create(tools={"pay": pay})
    project.write("eager.py", "a draft that does not even parse")

    found = parts(project, release, status=1)

    assert [name for name, part in found.items() if part["status"] == "failed"] == ["credentials"]
    assert "its schema doesn't fit its function" in found["code"]["detail"]
    assert project.sql("SELECT id FROM workers") == []


def test_code_that_ends_its_process_fails_and_a_missing_tokenizer_says_how_to_get_it(project):
    project.write("fatal.py", "import os\nos._exit(7)\ndef go(): ...")
    model = {"id": "openai/gpt-4o-2024-08-06", "tokenizer": "huggingface:example/absent"}
    release = project.create(model=model, tools={"go": {"python": "fatal:go", "schema": {"type": "object"}}})

    found = parts(project, release, status=1)

    assert "status 7" in found["code"]["detail"]
    assert found["context"]["status"] == "warning"
    assert found["context"]["fix"].startswith("huggingface:example/absent is not")


def test_defaults_are_checked_at_any_depth_and_through_references():
    rules = {
        "properties": {
            "a/b c": {"$ref": "#/$defs/name", "default": 1},
            "default": {"type": "array", "items": {"properties": {"n": {"enum": [1], "default": 2}}}},
            "optional": {"type": "string", "default": None},
            "fine": {"$ref": "#/$defs/name", "default": "x"},
        },
        "$defs": {"name": {"type": "string"}},
    }
    found = schema_findings(Spec("agent", {"tool": Tool(rules)}))
    assert [(check.detail.split("default of ")[1].split(" breaks")[0], check.status) for check in found] == [
        ("a/b c", "failed"),
        ("default.items.n", "failed"),
        ("optional", "warning"),
    ]
