"""Tool-result stores for the supervision tests. Each failure has one cause."""

import contextlib
import os
import uuid


class LinkedTexts:
    def __init__(self, path):
        self.path = path

    def get_path(self, ref):
        return self.path / ref.encode().hex()

    def get(self, ref):
        with contextlib.suppress(FileNotFoundError):
            return self.get_path(ref).read_bytes().decode(errors="surrogatepass")

    def put(self, ref, text):
        temporary_path = self.path / f"{uuid.uuid4()}.tmp"
        try:
            temporary_path.write_bytes(text.encode(errors="surrogatepass"))
            self.link_file(temporary_path, self.get_path(ref))
        finally:
            temporary_path.unlink(missing_ok=True)

    def link_file(self, source, destination):
        with contextlib.suppress(FileExistsError):
            os.link(source, destination)


class IgnoresLinkErrors(LinkedTexts):
    def link_file(self, source, destination):
        with contextlib.suppress(OSError):
            os.link(source, destination)


class WritesInPlace(LinkedTexts):
    def put(self, ref, text):
        with contextlib.suppress(FileExistsError), self.get_path(ref).open("xb") as file:
            file.write(text.encode(errors="surrogatepass"))
