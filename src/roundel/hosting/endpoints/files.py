"""The routes that take a file for a later message, and that serve what a reference stands for."""

import binascii
import io
import re
import string

from starlette.responses import Response

from roundel._util import on_thread
from roundel.content.caller import names_of
from roundel.content.messages import Media
from roundel.errors import RequestError
from roundel.hosting.body import bulk_work
from roundel.hosting.endpoints.threads import Shapes, path_ids, references_for
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.hosting.media import MEDIA_TYPE
from roundel.hosting.references import Reference
from roundel.protocols.agui.messages import kind_of
from roundel.runtime.access import Access
from roundel.runtime.limits import invalid
from roundel.sessions.entries import LARGE, blob_name
from roundel.sessions.rows import Upload

_PIECE = 3 << 16  # whole groups of base64, and little enough that the event loop gets its turns
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_NOT_DIGITS = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))
# A browser runs nothing in these. SVG, HTML, XML and PDF can all carry scripts.
_PASSIVE = re.compile(r"image/(png|jpeg|gif|webp|avif)|(audio|video)/[a-z0-9.-]+")
_HEADERS = {
    "cache-control": "no-store",
    "content-disposition": "attachment",
    "content-security-policy": "default-src 'none'; sandbox",
    "cross-origin-resource-policy": "same-site",
    "x-content-type-options": "nosniff",
}


async def upload_file(visit: Visit, shapes: Shapes) -> Response:
    """Answers with the part to put in a message. It is a PUT, which a foreign page cannot send unasked."""
    access = await visit.choose()
    thread_id, _ = path_ids(visit)
    request = visit.request
    limits = visit.limits
    media_type = _media_type(visit)
    name = request.query_params.get("filename")
    if name is not None:
        limits.check_id("filename", name)
    body = await request.body()
    if not body:
        raise invalid("The body is empty. Send the file's bytes.")
    data = await on_thread(bulk_work, _encoded, body)
    data = await access.redacted_file(thread_id, media_type, data)
    if len(data) < LARGE:  # a thread keeps no blob for it, so a reference would not outlast the upload
        return json_response(shapes.attachment(Media(kind_of(media_type), media_type, data.decode(), name=name)), 201)
    blob = await on_thread(bulk_work, blob_name, data)
    upload = Upload(access.key(thread_id), blob, *names_of(access.caller), data)
    store = await access.store()
    if not await store.put_upload(upload, limits.unused_upload_seconds, limits.unused_upload_bytes):
        message = f"Your unused uploads would have over {limits.unused_upload_bytes:,} bytes (unused_upload_bytes)."
        raise RequestError(429, "too_many_uploads", message)
    url = references_for(visit).url(blob, media_type)
    return json_response(shapes.attachment(Media(kind_of(media_type), media_type, url=url, name=name)), 201)


def _media_type(visit: Visit) -> str:
    media_type = visit.request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_form = media_type in ("multipart/form-data", "application/x-www-form-urlencoded")
    if is_form or len(media_type) > visit.limits.id_length or not MEDIA_TYPE.fullmatch(media_type):
        message = "Send the file's bytes as the body, not in a form, and its own type as the Content-Type."
        raise RequestError(415, "unsupported_media_type", message)
    return media_type


async def read_file(visit: Visit) -> Response:
    access = await visit.choose()
    return await file_response(access, Reference.parse(visit.request.path_params["roundel_file"]))


async def file_response(access: Access, reference: Reference | None) -> Response:
    """The file that a reference stands for. Whatever it says that it is, a browser gets it as data."""
    data = await reference.read(access) if reference else None
    if reference is None or data is None:
        raise RequestError(404, "file_not_found", "There is no such file.")
    if reference.media_type is None:
        return Response(data, headers=_HEADERS, media_type="text/plain")
    claimed = reference.media_type.partition(";")[0].lower()
    media_type = claimed if _PASSIVE.fullmatch(claimed) else "application/octet-stream"
    return Response(await on_thread(bulk_work, _decoded, data), headers=_HEADERS, media_type=media_type)


def _encoded(body: bytes) -> bytes:
    encoded = io.BytesIO()
    view = memoryview(body)
    for start in range(0, len(body), _PIECE):
        encoded.write(binascii.b2a_base64(view[start : start + _PIECE], newline=False))
    return encoded.getvalue()


def _decoded(data: bytes) -> bytes:
    """The bytes of a client's base64, which may come in lines, without padding, or in the alphabet for URLs."""
    decoded = io.BytesIO()
    rest = b""
    for start in range(0, len(data), _PIECE):
        digits = rest + data[start : start + _PIECE].translate(_TO_STANDARD, _NOT_DIGITS)
        whole = len(digits) - len(digits) % 4
        decoded.write(binascii.a2b_base64(digits[:whole]))
        rest = digits[whole:]
    if len(rest) > 1:
        decoded.write(binascii.a2b_base64(rest + b"=="))
    return decoded.getvalue()
