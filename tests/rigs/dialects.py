"""Models of the rules by which stores that speak S3 differ from moto. Set one as `s3.server.dialect`.

Each gets a werkzeug request, and the function that passes it on. They follow the stores' documentation.
"""

import collections
import re

from tests.s3 import error


def express(request, pass_on):
    if not request.args.get("prefix", "/").endswith("/") and request.args["prefix"]:
        return error(400, "InvalidRequest", "Prefixes must end in a delimiter.")
    return pass_on()


def minio(request, pass_on):
    """Lists multipart uploads only by their exact key."""
    response = pass_on()
    if request.method == "GET" and "uploads" in request.args:
        key = f"<Key>{request.args.get('prefix')}</Key>"
        text = response.get_data(as_text=True)
        response.set_data(re.sub(r"(?s)<Upload>.*?</Upload>", lambda one: one[0] * (key in one[0]), text))
    return response


class R2:
    """All parts but the last have one size."""

    def __init__(self):
        self._sizes = collections.defaultdict(dict)

    def __call__(self, request, pass_on):
        sizes = self._sizes[request.args.get("uploadId")]
        if "partNumber" in request.args:
            span = re.findall(r"\d+", request.headers.get("x-amz-copy-source-range", ""))
            size = int(span[1]) - int(span[0]) + 1 if span else request.content_length
            sizes[int(request.args["partNumber"])] = size
        elif request.method == "POST" and sizes:
            *full, last = (size for _, size in sorted(sizes.items()))
            if any(size != full[0] or size < last for size in full):
                return error(400, "InvalidPart", "All non-trailing parts must have the same length.")
        return pass_on()


class Checksums:
    """The parts and the completion carry the algorithm that the upload was begun with, and no other."""

    def __init__(self):
        self._algorithms = {}

    def __call__(self, request, pass_on):
        sent = {name.lower().removeprefix("x-amz-checksum-").upper() for name, _ in request.headers}
        sent &= {"CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256"}
        if "uploads" in request.args and request.method == "POST":
            self._algorithms[request.path] = request.headers.get("x-amz-checksum-algorithm")
        wanted = self._algorithms.get(request.path)
        if len(sent) > 1 or (wanted and "partNumber" in request.args and sent != {wanted}):
            return error(400, "InvalidRequest", "Checksum Type mismatch occurred.")
        if wanted and request.method == "POST" and "uploadId" in request.args:
            body = request.environ["wsgi.input"].getvalue().decode()
            if body.count(f"<Checksum{wanted}>") != body.count("<Part>"):
                return error(400, "InvalidRequest", "The request must include the checksum for each part.")
        return pass_on()
