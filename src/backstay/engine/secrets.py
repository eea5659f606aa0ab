"""Redacting this process's secrets from receipts and errors."""

import os
from typing import Any

from backstay.core.errors import Failed, NotSent
from backstay.core.redaction import Redactor, own_credentials
from backstay.core.release import Spec
from backstay.core.values import MAX_TEXT_LENGTH, cut_receipt, receipt_json, storable, to_text


class Secrets(Redactor):
    """The values, in this process, of the credentials that a release declares, and of Backstay's own."""

    def __init__(self, spec: Spec) -> None:
        super().__init__([*spec.credential_names(), *own_credentials(os.environ)], os.environ)

    def receipt(self, receipt: Any) -> bytes:
        # Redacted before it is cut, or the cut could leave half a secret.
        return cut_receipt(self.json(receipt_json(receipt)))

    def describe(self, error: BaseException) -> str:
        try:
            message = str(error)
        except Exception:
            message = ""
        if not message or not isinstance(error, Failed | NotSent):
            message = f"{type(error).__name__}: {message}".removesuffix(": ")
        return self.text(storable(message))[:MAX_TEXT_LENGTH]

    def payload(self, receipt: Any, error: BaseException | None) -> str:
        """A report's payload."""
        if error is None:
            return f'{{"receipt":{self.receipt(receipt).decode()}}}'
        return to_text({"reason": self.describe(error)})
