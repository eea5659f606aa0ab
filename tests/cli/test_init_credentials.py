"""`init` finds each tool's credentials in its code, whether or not they are set."""

import subprocess
import sys
import textwrap

from ruamel.yaml import YAML

from backstay.integrations.init.credentials import find_credentials
from backstay.manifest.build import build_bundle
from tests.support.project import MODEL, Project, schema

VALUE = "n3Fy7Dq1Uj5Xs9Ck2Pw6Re8B"
CONFIG = """
    import os
    from pydantic_settings import BaseSettings, SettingsConfigDict

    class Settings(BaseSettings):
        model_config = SettingsConfigDict(env_prefix="shop_")
        mail_password: str = ""
        sms: SecretStr = Field(alias="TWILIO")
        sort_key: str = "created"

    settings = Settings()
    try:
        CHAT = os.environ["SLACK_WEBHOOK_URL"]
    except KeyError:
        CHAT = None
    UNUSED = os.getenv("UNUSED_TOKEN")
"""
TOOLS = """
    import os
    from os import getenv
    import requests, stripe
    import config
    from config import settings

    NAME = "GITHUB_TOKEN"
    stripe.api_key = os.getenv("STRIPE_KEY")
    session = requests.Session()
    session.headers.update({"X-Key": require_env("CRM_API_KEY")})

    def _headers():
        return {"Authorization": getenv(NAME)}

    def at_import(): return stripe.Refund.create()
    def in_a_client(): return session.post("/")
    def in_a_helper(): return requests.post("/", headers=_headers())
    def in_another_module(): return config.CHAT
    def in_settings(): return settings.mail_password, settings.sort_key
    def by_alias(): return config.settings.sms
    def with_a_default(): return getenv("SHOP_DSN", "postgresql://app@db/shop"), getenv("PAY_TOKEN", "")
    def none(row): return os.environ["SORT_KEY"], getenv("MAX_TOKENS"), getenv("REDIS_KEY", "jobs"), row["API_KEY"]
"""


def test_credentials_are_found_wherever_the_code_reads_them(tmp_path):
    expected = {
        "at_import": ["STRIPE_KEY"],
        "in_a_client": ["CRM_API_KEY"],
        "in_a_helper": ["GITHUB_TOKEN"],
        "in_another_module": ["SLACK_WEBHOOK_URL"],
        "in_settings": ["SHOP_MAIL_PASSWORD"],
        "by_alias": ["TWILIO"],
        "with_a_default": ["PAY_TOKEN"],
        "none": [],
    }
    project = Project(tmp_path, None)
    project.write("config.py", CONFIG)
    project.write("tools.py", TOOLS)
    tools = {name: {"python": f"tools:{name}", "schema": schema()} for name in expected}

    bundle = build_bundle(project.write("backstay.yaml", {"agent": "shop", "model": {"id": MODEL}, "tools": tools}))

    assert find_credentials(bundle) == expected


def test_a_key_from_a_dotenv_file_is_declared_ships_and_stays_out_of_the_ledger(backstay, tmp_path):
    (tmp_path / ".env").write_text(f"STRIPE_API_KEY={VALUE}\n")
    source = """
        import os, dotenv
        dotenv.load_dotenv()
        KEY = os.getenv("STRIPE_API_KEY")

        def refund(order: str):
            if order == "bad":
                raise ValueError(f"{KEY} was refused, sorted by {os.environ.get('SORT_KEY')}")
    """
    (tmp_path / "pay.py").write_text(textwrap.dedent(source))

    backstay("init", "--from", "pay", "--model", "openai/gpt-5.6-sol", "--ship")
    code = "import backstay\nwith backstay.connect().run('one') as run:\n    run.call('refund', {'order': 'bad'})"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stderr

    assert YAML().load(tmp_path / "backstay.yaml")["tools"]["refund"]["credentials"] == {"STRIPE_API_KEY": []}
    for record in (printed, backstay("ledger", "export").stdout):
        assert "[redacted STRIPE_API_KEY] was refused" in record
        assert VALUE not in record
