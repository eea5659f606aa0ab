"""The console's links, sessions, forms and background jobs. Only jobs belong to one agent."""

from typing import Literal

from msgspec.structs import asdict

from backstay.core.record import Record
from backstay.store.transaction import Transaction

JobState = Literal["running", "stopping", "stopped", "finished", "failed", "interrupted"]
_AT_WORK = "state IN ('running', 'stopping')"


class SessionRow(Record, frozen=True):
    """A browser's session, and the token that it acts with."""

    token: str
    owns_token: bool
    browser: str | None
    """The same for every session that was begun in one browser."""


class Job(Record, frozen=True):
    """A compensation that the console runs in the background."""

    id: str
    actor: str
    state: JobState
    problem: str | None

    @property
    def is_at_work(self) -> bool:
        """Whether it has yet to end."""
        return self.state in ("running", "stopping")


def add_link(tx: Transaction, digest: str, actor: str, seconds: float) -> None:
    """Stores a sign-in link, and removes those that have expired."""
    tx.execute("DELETE FROM console_links WHERE expires_at <= {now}")
    sql = "INSERT INTO console_links VALUES (:digest, :actor, :expires_at)"
    tx.execute(sql, digest=digest, actor=actor, expires_at=tx.now + seconds)


def actor_of_link(tx: Transaction, digest: str) -> str | None:
    """Returns who a link was made for, or None once it has been used."""
    actor: str | None = tx.value("SELECT actor FROM console_links WHERE digest = :digest", digest=digest)
    return actor


def use_link(tx: Transaction, digest: str) -> str | None:
    """Uses a link up, and returns who it was made for. Only one caller gets an answer."""
    sql = "DELETE FROM console_links WHERE digest = :digest AND expires_at > {now} RETURNING actor"
    actor: str | None = tx.value(sql, digest=digest)
    return actor


def add_session(tx: Transaction, digest: str, session: SessionRow, seconds: float) -> None:
    """Stores a session, and removes those that have expired."""
    tx.execute("DELETE FROM console_sessions WHERE expires_at <= {now}")
    sql = "INSERT INTO console_sessions VALUES (:digest, :token, :owns_token, :expires_at, :browser)"
    tx.execute(sql, digest=digest, expires_at=tx.now + seconds, **asdict(session))


def session(tx: Transaction, digest: str) -> SessionRow | None:
    """Returns a session, unless it has expired."""
    sql = "SELECT token, owns_token, browser FROM console_sessions WHERE digest = :digest AND expires_at > {now}"
    return tx.one(SessionRow, sql, digest=digest)


def end_sessions(tx: Transaction, digest: str) -> list[SessionRow]:
    """Ends a session and all the others of its browser, and returns them."""
    sql = """DELETE FROM console_sessions
        WHERE digest = :digest OR browser = (SELECT browser FROM console_sessions WHERE digest = :digest)
        RETURNING token, owns_token, browser"""
    return tx.all(SessionRow, sql, digest=digest)


def begin_form(tx: Transaction, digest: str, seconds: float) -> bool:
    """Returns whether the caller is the first to take up this form."""
    tx.execute("DELETE FROM console_forms WHERE expires_at <= {now}")
    sql = "INSERT INTO console_forms VALUES (:digest, '', :expires_at) ON CONFLICT DO NOTHING"
    return bool(tx.execute(sql, digest=digest, expires_at=tx.now + seconds))


def answer_to_form(tx: Transaction, digest: str) -> str | None:
    """Returns None for a form that nobody has taken up, and an empty text while it is being carried out."""
    answer: str | None = tx.value("SELECT answer FROM console_forms WHERE digest = :digest", digest=digest)
    return answer


def end_form(tx: Transaction, digest: str, answer: str | None) -> None:
    """Keeps a form's answer or, with none, forgets the form."""
    change = "UPDATE console_forms SET answer = :answer" if answer else "DELETE FROM console_forms"
    tx.execute(f"{change} WHERE digest = :digest", digest=digest, answer=answer)


def job(tx: Transaction, subject: str) -> Job | None:
    """Returns a subject's latest job. One whose replica has gone silent is `interrupted`."""
    sql = f"""SELECT id, actor, CASE WHEN {_AT_WORK} AND held_until <= {{now}} THEN 'interrupted' ELSE state END,
        problem FROM console_jobs WHERE agent = :agent AND subject = :subject"""
    return tx.one(Job, sql, subject=subject)


def subjects_at_work(tx: Transaction) -> list[str]:
    """Returns the subjects of the jobs that are running."""
    sql = f"SELECT subject FROM console_jobs WHERE agent = :agent AND {_AT_WORK} AND held_until > {{now}} ORDER BY 1"
    return [subject for (subject,) in tx.rows(sql)]


def begin_job(tx: Transaction, subject: str, job_id: str, seconds: float) -> None:
    """Stores a running job, in place of the subject's last one."""
    tx.execute("DELETE FROM console_jobs WHERE agent = :agent AND subject = :subject", subject=subject)
    sql = "INSERT INTO console_jobs VALUES (:agent, :subject, :id, :actor, 'running', NULL, :until)"
    tx.execute(sql, subject=subject, id=job_id, actor=tx.actor, until=tx.now + seconds)


def renew_job(tx: Transaction, job_id: str, seconds: float) -> None:
    """Extends a job's lease."""
    sql = "UPDATE console_jobs SET held_until = :until WHERE agent = :agent AND id = :id"
    tx.execute(sql, id=job_id, until=tx.now + seconds)


def move_job(tx: Transaction, job_id: str, state: JobState, problem: str | None = None) -> None:
    """Sets a job's state, unless it has already ended."""
    sql = f"UPDATE console_jobs SET state = :state, problem = :problem WHERE agent = :agent AND id = :id AND {_AT_WORK}"
    tx.execute(sql, id=job_id, state=state, problem=problem)
