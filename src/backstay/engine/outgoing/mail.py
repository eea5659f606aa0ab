"""Observes mail that is sent with `smtplib`. Only the DATA command delivers anything."""

import re
from functools import partial
from typing import Any

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing.patching import Steps, connecting, observe, when_imported
from backstay.engine.outgoing.watch import Stopped, Watch

_SERVER = "the mail server"
_MADE_FOR_EACH_MAIL = re.compile(
    r"""^(date|message-id):.*(\n[ \t].*)*|boundary=("[^"\n]*"|\S+)|^--\S+""", re.IGNORECASE | re.MULTILINE
)


def install() -> None:
    """Wraps `smtplib` when it is imported."""
    when_imported("smtplib", _patch)


def _patch(smtplib: Any) -> None:
    observe(smtplib.SMTP, "connect", connecting(lambda _, host="localhost", *args, **options: str(host)))
    observe(smtplib.SMTP, "send", _command)
    observe(smtplib.SMTP, "data", partial(_data, smtplib))
    for name in ("mail", "rcpt", "auth"):
        observe(smtplib.SMTP, name, partial(_envelope, smtplib))


def _command(watch: Watch, client: Any, s: str | bytes) -> Steps:
    # Code that speaks the protocol itself delivers without calling `data`.
    if s[:4].upper() in ("DATA", "BDAT", b"DATA", b"BDAT"):
        watch.note_once("mail to", _SERVER)
    yield


def _envelope(smtplib: Any, watch: Watch, /, *args: Any, **options: Any) -> Steps:
    try:
        code, _ = yield
    except smtplib.SMTPResponseException as error:
        watch.note(Action("mail to", _SERVER, ActionStatus.REFUSED, status=error.smtp_code))
        raise
    except OSError:
        watch.note(Action("mail to", _SERVER, ActionStatus.NO_CONNECTION))
        raise
    if code >= 400:
        watch.note(Action("mail to", _SERVER, ActionStatus.REFUSED, status=code))


def _data(smtplib: Any, watch: Watch, client: Any, msg: str | bytes) -> Steps:
    identity = "mail", _mail_hash(msg) if isinstance(msg, str | bytes) else None
    if identity in watch.state and not watch.tool.idempotent:
        watch.note(Action("mail to", _SERVER, ActionStatus.STOPPED))
        raise Stopped("this mail got no answer, so Backstay did not let it be sent again")
    action = watch.begin(Action("mail to", _SERVER, ActionStatus.IN_FLIGHT))
    try:
        action.status, _ = yield
    except smtplib.SMTPDataError as error:
        action.answer, action.status = ActionStatus.REFUSED, error.smtp_code
        raise
    except BaseException:
        action.answer = watch.state[identity] = ActionStatus.UNANSWERED
        raise
    # smtplib gives -1 for a reply that it can't read.
    action.answer = {2: ActionStatus.ACCEPTED, 4: ActionStatus.REFUSED, 5: ActionStatus.REFUSED}.get(
        action.status // 100, ActionStatus.UNANSWERED
    )


def _mail_hash(message: str | bytes) -> int:
    """Hashes a mail without what is made anew each time that it is built: its date, its id and its boundaries."""
    return hash(_MADE_FOR_EACH_MAIL.sub("", message if isinstance(message, str) else message.decode("latin-1")))
