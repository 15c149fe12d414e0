"""Which of a client's attachments may reach a model."""

import re
from collections.abc import Collection, Iterable

from roundel._util import as_list
from roundel.chat.updates import Notice
from roundel.content.caller import Caller, names_of
from roundel.content.messages import Media, Text, named
from roundel.hosting.references import Reference, resolve
from roundel.runtime.access import Access
from roundel.sessions.rows import Mark
from roundel.sessions.store import SessionStore

_ISSUED = "file"
# Stricter than any URL parser, so that the model's server cannot read another host out of it than we do.
_URL = re.compile(
    r"https?://(?P<host>[a-z0-9.-]+|\[[0-9a-f:]+\])(?P<port>:\d+)?([/?#][^\s\\]*)?", re.IGNORECASE | re.ASCII
)
MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(; ?[\w.+-]+=[\w.+-]+)*", re.ASCII)
_MAX_NOTICES = 20


class MediaPolicy:
    """A model's server fetches URLs from inside the operator's network, and reads files with the operator's key.

    So a URL passes only if its host is named in `hosts` (with its port, if it has one), and a file handle only if
    it was issued to this isolation key.
    """

    def __init__(self, hosts: Collection[str], store: SessionStore) -> None:
        self._hosts = {host.lower() for host in as_list(hosts)}
        self._store = store

    async def issue(self, caller: Caller, isolation: str, file_id: str) -> None:
        """Record a handle in the store, where it is erased and expired like a conversation."""
        await self._store.put_mark(Mark(_ISSUED, isolation, file_id, *names_of(caller)))

    async def admit(
        self, parts: Iterable[Text | Media | None], access: Access, notices: list[Notice]
    ) -> list[Text | Media]:
        """The parts that may pass, with the data of any references.

        Each other one leaves a note for the model and a notice for the client. None stands for a part that could not
        be read.
        """
        admitted: list[Text | Media] = []
        for part in await resolve(access, parts):
            if part is None:
                part = _left_out("An attachment", "its type is not supported", notices)
            elif isinstance(part, Media):
                reason = await self._objection(part, access.isolation)
                if reason:
                    part = _left_out(named(part) if part.name else "An attachment", reason, notices)
            admitted.append(part)
        return admitted

    async def _objection(self, media: Media, isolation: str) -> str | None:
        if Reference.of(media):
            return "its file has expired, was deleted, or is not yours"
        if media.url is not None:
            url = _URL.fullmatch(media.url)
            is_allowed = url and f"{url['host']}{url['port'] or ''}".lower() in self._hosts
            return None if is_allowed else "its URL's host is not allowed"
        file_id = media.file_id
        if file_id is not None:
            issued = file_id.isprintable() and await self._store.find_marks(_ISSUED, isolation, file_id)
            return None if issued else "its file was not issued to you"
        if not media.data:
            return "it is empty"
        return None if MEDIA_TYPE.fullmatch(media.media_type or "") else "it has no media type"


def _left_out(what: str, reason: str, notices: list[Notice]) -> Text:
    """Add a notice for the client, and return the note for the model."""
    if len(notices) < _MAX_NOTICES:
        notices.append(Notice("part_skipped", f"{what} was left out: {reason}."))
    return Text("[An attachment was left out.]")
