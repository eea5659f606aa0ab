"""The halt switch, which is on every page."""

from collections.abc import Sized

from starlette.responses import Response

from backstay.control.halting import halt, resume
from backstay.core.errors import Refused
from backstay.core.wording import plural
from backstay.server.console import browser
from backstay.server.console.visit import Done, Page, Visit


def pulse(visit: Visit) -> Page | Response:
    """Only the bar, for the `page` that otherwise stands still. A person who opens this address gets that page."""
    page = visit.query.get("page") or visit.url()
    return Page("base.html", {"here": page}) if visit.is_poll else browser.redirect(page)


def halt_writes(visit: Visit) -> Done:
    done = visit.backend.call(halt, visit.reason)
    what = "Halted." if done.earlier is None else "It was halted already, and the earlier reason is kept."
    return Done(visit.form.get("next") or visit.url(), f"{what} No new write will be sent.{had_left(done.on_the_wire)}")


def had_left(on_the_wire: Sized) -> str:
    """Returns a sentence about the requests that it was too late to stop, if there are any."""
    return f" {plural(len(on_the_wire), 'request')} had already left." if on_the_wire else ""


def resume_writes(visit: Visit) -> Done:
    visit.backend.require(resume)
    back = visit.form.get("next") or visit.url()
    if visit.halt is None:
        return Done(back, "Writes had been resumed already.")
    if visit.form.get("halt") != str(visit.halt.id):
        raise Refused(
            f"there has been another halt, by {visit.halt.actor}, so nothing was resumed", hint="Read its reason first."
        )
    visit.backend.call(resume, visit.reason)
    return Done(back, "Resumed. Writes are sent again.")
