"""Keeps redacted values, encrypted, for the tools that need them."""

import asyncio
import base64
import hmac
import re
import string
import threading

from cryptography.fernet import Fernet, InvalidToken

from roundel.chat.ambient import current_run
from roundel.errors import ToolError
from roundel.middleware.scanning import PLACEHOLDER
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

_SEALED = Slot("sealed", str, Lasts.THREAD)


class Vault:
    """One conversation's values. A placeholder names its value, and means nothing in any other conversation."""

    def __init__(self, key: bytes, session: Session | None) -> None:
        run = current_run()
        conversation = tuple(run.key) if run else ()
        self._key = hmac.digest(key, repr(conversation).encode(), "sha256")
        self._cipher = Fernet(base64.urlsafe_b64encode(hmac.digest(self._key, b"cipher", "sha256")))
        self._session = session.root if session else Session()
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    def put(self, kind: str, value: str) -> str:
        """Keep a value, and return its placeholder."""
        data = value.encode(errors="replace")
        digest = hmac.digest(self._key, b"name " + data, "sha256")
        name = "".join(string.ascii_lowercase[byte % 26] for byte in digest[:10])
        if threading.get_ident() == self._loop_thread:
            self._keep(name, data)
        else:  # a long text is redacted on another thread
            self._loop.call_soon_threadsafe(self._keep, name, data)
        return f"[{kind}:{name}]"

    def _keep(self, name: str, data: bytes) -> None:
        if self._session.read(_SEALED[name]) is None:
            self._session.write(_SEALED[name], self._cipher.encrypt(data).decode())

    def reveal(self, text: str, label: str = "") -> str:
        """The text with values in place of their placeholders. Raises `ToolError` if one is not known here."""
        return PLACEHOLDER.sub(self._value, text)

    def _value(self, placeholder: re.Match[str]) -> str:
        if placeholder[2] is None:  # another `Redact` made it, and kept nothing
            return placeholder[0]
        try:
            return self._cipher.decrypt(self._session.read(_SEALED[placeholder[2]]) or "").decode()
        except InvalidToken:
            raise ToolError(f"The value of {placeholder[0]} is not known. Ask the user for it again.") from None
