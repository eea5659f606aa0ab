"""A secret that nobody declared stays out of the record, however the tool came by it."""

import hashlib
import textwrap

import pytest

from backstay.core.errors import InvalidInput
from backstay.manifest.build import build_bundle
from tests.support.project import cases, failure, schema

VALUE = "q7Zt4Lm9Xw2Rb8Nc5Vd1Hk3P"
FROM_VAULT = "bytes.fromhex('HEX').decode()"
on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)

TOOL = """
def pay(fail=False):
    if fail:
        raise ValueError(f"{read()} was refused")
    return {"id": "ch_1", "echo": read()}

def undo(effect):
    return {"undone": effect.receipt["id"], "echo": read()}
"""
SOURCES = {
    "getenv at the call": ("import os\ndef read(): return os.getenv('PAY_KEY')", {"PAY_KEY": VALUE}, {}),
    "a URL's password": (
        "import os\ndef read(): return os.getenv('DB').split(':')[2].split('@')[0]",
        {"DB": f"postgresql://app:{VALUE}@db/shop"},
        {},
    ),
    "a .env file that never reaches the environment": (
        "import dotenv, pathlib\n"
        "def read(): return dotenv.dotenv_values(pathlib.Path(__file__).with_name('.env'))['PAY_TOKEN']",
        {},
        {".env": f"\ufeffDEBUG=1\r\nexport PAY_TOKEN={VALUE}  # live\r\n"},
    ),
    "a TOML file": (
        "import tomllib, pathlib\n"
        "def read(): return tomllib.loads(pathlib.Path(__file__).with_name('secrets.toml').read_text())['pay']['key']",
        {},
        {"secrets.toml": f'[pay]\nkey = "{VALUE}"\n'},
    ),
    "a file that a variable names": (
        "import os\ndef read(): return open(os.environ['PAY_TOKEN_FILE']).read().strip()",
        {"PAY_TOKEN_FILE": "ROOT/../mounted"},
        {"../mounted": f"{VALUE}\n"},
    ),
    "a file that the code names": (
        "def read(): return open('ROOT/../run/secrets/pay').read()",
        {},
        {"../run/secrets/pay": VALUE},
    ),
    "a vault at import": (f"API_KEY = {FROM_VAULT}\ndef read(): return API_KEY", {}, {}),
    "a class's constant": (f"class Config:\n    PAY_KEY = {FROM_VAULT}\ndef read(): return Config.PAY_KEY", {}, {}),
    "a settings object": (
        "import pydantic\nclass Settings(pydantic.BaseModel):\n    pay: pydantic.SecretStr\n"
        f"settings = Settings(pay={FROM_VAULT})\ndef read(): return settings.pay.get_secret_value()",
        {},
        {},
    ),
    "a client's header": (
        f"import httpx\napi = httpx.Client(headers={{'X-Pay-Token': {FROM_VAULT}}})\n"
        "def read(): return api.headers['x-pay-token']",
        {},
        {},
    ),
}


@pytest.fixture
def secret(request):
    """Each test has its own, since the modules of earlier tests stay loaded."""
    return "k9" + hashlib.sha256(request.node.name.encode()).hexdigest()[:22]


def ship(project, source):
    project.write("payments.py", source)
    tool = {"python": "payments:pay", "compensate": "payments:undo"}
    project.ship(tools={"pay": tool | {"schema": schema({"fail": {"type": "boolean"}, "password": {}}, [])}})


def exported(project):
    return project.cli("ledger", "export").stdout


@on_sqlite
@pytest.mark.parametrize("source", SOURCES)
def test_an_undeclared_secret_is_in_no_receipt_or_error(project, monkeypatch, source, secret):
    def filled(text):
        return text.replace("ROOT", str(project.root)).replace(VALUE, secret).replace("HEX", secret.encode().hex())

    code, variables, files = SOURCES[source]
    for name, value in variables.items():
        monkeypatch.setenv(name, filled(value))
    for name, content in files.items():
        project.write(name, filled(content))
    ship(project, filled(code) + TOOL)

    with project.connect().run("one") as run:
        assert run.call("pay", {}) == {"id": "ch_1", "echo": secret}
        reason = failure(run, "pay", {"fail": True}).reason

    assert "] was refused" in reason
    assert secret not in reason + exported(project)
    assert project.effects()[0]["receipt"]["id"] == "ch_1"


def test_a_compensator_gets_its_id_and_leaks_no_undeclared_secret(project, monkeypatch):
    monkeypatch.setenv("PAY_KEY", VALUE)
    ship(project, SOURCES["getenv at the call"][0] + TOOL)
    with project.connect().run("one") as run:
        run.call("pay", {})
    project.cli("compensate", "--release", "r1", "--yes")
    assert project.effects()[-1]["receipt"] == {"undone": "ch_1", "echo": "[redacted PAY_KEY]"}
    assert VALUE not in exported(project) + project.cli("report", "r1").stdout


@on_sqlite
def test_a_secret_from_a_vault_at_the_call_is_in_no_error(project, secret):
    source = f"""
        def send(headers):
            raise OSError(f"{{headers['X-Auth-Token']}} was refused")

        def pay(fail=False):
            try:
                send({{"X-Auth-Token": {FROM_VAULT}}})
            except OSError as error:
                raise ValueError(str(error)) from None

        undo = pay
    """
    ship(project, textwrap.dedent(source).replace("HEX", secret.encode().hex()))
    with project.connect().run("one") as run:
        assert "[redacted X_Auth_Token] was refused" in failure(run, "pay", {}).reason
    assert secret not in exported(project)


@on_sqlite
def test_a_key_that_is_set_or_rotated_in_a_running_process_is_redacted_at_once(project, monkeypatch):
    ship(project, "import os\nseen = []\ndef read(): return seen.append(os.getenv('PAY_KEY')) or [*seen]" + TOOL)
    with project.connect().run("one") as run:
        run.call("pay", {})
        for value in (VALUE.lower(), VALUE.upper()):
            monkeypatch.setenv("PAY_KEY", value)
            run.call("pay", {})
    assert project.effects()[-1]["receipt"]["echo"] == [None, "[redacted PAY_KEY]", "[redacted PAY_KEY]"]


def test_calls_that_differ_only_in_a_redacted_argument_stay_different_calls(project):
    ship(project, "sent = []\ndef pay(password): return sent.append(password) or len(sent)\nundo = pay")
    agent = project.connect()
    for _ in range(2):
        with agent.run("one", again="replay") as run:
            assert [run.call("pay", {"password": each}) for each in ("hunter-22", "hunter-23")] == [1, 2]
    assert [effect["args"] for effect in project.effects()] == [{"password": "[redacted password]"}] * 2


@on_sqlite
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (f"greeting = '{VALUE[::-1]}'", "the value of PAY_TOKEN"),
        (f"stripe = 'sk_live_{VALUE}'", "an API key"),
        (f"API_KEY = '{VALUE}'", "a password or a key"),
        (f"URL = 'postgresql://app:{VALUE}@db/shop'", "a password or a key"),
        ("URL = 'postgresql://postgres:postgres@db/shop'", None),
        (f"API_KEY = 'sk_test_{VALUE}'", None),
        ("token = get_OAuth2_access_token_v2 = None", None),
        (f"BEARER_TOKEN = '{'A' * 21}{VALUE}'", "a password or a key"),
        (f"# Keys look like sk-ant-api03-{'X' * 40}, or ghp_1234567890abcdefghijklmnopqrstuvwxyz", None),
        ("api_key, secret = dict(api_key='YourOpenAiApiKey1GoesHere'), dict(api_key='AKIAIOSFODNN7EXAMPLE')", None),
        ("SECRET = 'arn:aws:secretsmanager:us-east-1:481516234210:secret:Stripe-q7Zt4L'", None),
    ],
    ids=range(11),
)
def test_a_release_stores_no_secret_that_is_written_in_its_code(project, monkeypatch, line, problem):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    project.write(".env", f"PAY_TOKEN={VALUE[::-1]}")
    project.write("settings.py", f"import os\n{line}\n")
    project.describe(launch={"credentials": {"DB_PASSWORD": []}}, files=["settings.py"])
    if problem is None:
        assert "settings.py" in build_bundle(project.root / "backstay.yaml").spec.files
    else:
        with pytest.raises(InvalidInput, match=f"settings.py, line 2, holds {problem}"):
            build_bundle(project.root / "backstay.yaml")


@on_sqlite
def test_a_key_that_an_operator_pastes_into_a_reason_is_not_kept(project):
    project.ship()
    project.ship("Another prompt.")
    for command in ("halt", "rollback"):
        project.cli(command, "--reason", f"Stripe says: Expired API Key sk_live_{VALUE}")
    assert VALUE not in exported(project)
    assert exported(project).count("Expired API Key [redacted key]") == 2


@on_sqlite
def test_a_settings_file_is_not_written_back_with_its_secrets_redacted(project, provider):
    project.ship()
    with project.connect().run("one") as run:
        refused = failure(run, "launch", cases("DEBUG=1\nPAY_KEY='[redacted PAY_KEY]'\n"))
        run.call("launch", cases("The provider said: invalid key [redacted PAY_KEY]"))
    assert (refused.outcome, "would destroy that secret" in refused.reason) == ("BLOCKED", True)
    assert len(provider.requests) == 1


def test_a_reconciler_that_searched_by_redacted_arguments_causes_no_duplicate(project, provider):
    project.write("search.py", "import backstay\ndef by_arguments(effect): return backstay.Absent()")
    project.ship(launch={"reconcile": "search:by_arguments"})
    provider.script.append("lose")
    with project.connect().run("one") as run:
        effect = failure(run, "launch", cases(f"postgresql://app:{VALUE}@db/shop")).intent_id
    project.sql("UPDATE intents SET timeout = 0, deadline = 0")

    assert "with a secret redacted" in project.cli("reconcile").output
    assert project.outcomes() == ["UNKNOWN"]

    project.cli("resolve", effect, "--as", "SUCCEEDED", "--reason", "seen", "--receipt", f'{{"api_key": "{VALUE}"}}')
    assert VALUE not in exported(project)
