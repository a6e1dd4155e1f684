"""Runs gcp-storage-emulator with what it lacks of Google's API: conditional uploads, access rules and chunks by POST.

python gcs_emulator.py PORT BUCKET
"""

import http.server
import sys
from http import HTTPStatus
from urllib.parse import unquote

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound


def guarded(handler):
    def handle(request, response, storage):
        if "upload_id" in request.query:
            return server.objects.upload_partial(request, response, storage)
        name = object_name(request)
        if (allowed := request.get_header("X-Allowed")) and (name is None or not f"/{name}".startswith(allowed)):
            response.status = HTTPStatus.FORBIDDEN
        elif request.query.get("ifGenerationMatch") not in (None, [generation(storage, name)]):
            response.status = HTTPStatus.PRECONDITION_FAILED
        else:
            return handler(request, response, storage)
        return response.json({"error": {"code": response.status.value, "message": response.status.phrase}})

    return handle


def object_name(request):
    """The prefix for a listing, and None for a request about the bucket itself."""
    if isinstance(request.data, dict):
        return request.data.get("meta", request.data).get("name")
    _, about_objects, name = request.path.partition(f"/b/{BUCKET}/o")
    return unquote(name[1:]) or request.query.get("prefix", [""])[0] if about_objects else None


def generation(storage, name):
    try:
        return str(storage.get_file_obj(BUCKET, name)["generation"])
    except NotFound:
        return "0"


if __name__ == "__main__":
    PORT, BUCKET = sys.argv[1:]
    for _, handlers in server.HANDLERS:
        handlers.update({method: guarded(handler) for method, handler in handlers.items()})
        handlers.setdefault("DELETE", lambda request, response, storage: None)  # Cancels an upload.
    http.server.HTTPServer.request_queue_size = 128  # It takes one request at a time.
    server.create_server("127.0.0.1", int(PORT), in_memory=True, default_bucket=BUCKET).run()
