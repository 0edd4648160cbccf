"""The edge-case files of the `index` fixture."""

import os

INJECTION_LABEL = "<script>alert(1)&amp;{{ 7 * 7 }}"
INJECTION_PATH = f"{INJECTION_LABEL}/\"'><img src=x onerror=alert(2)>.jpg"
DUPLICATE_PATH = "a/duplicate with a very long name " + "w" * 120 + ".jpg"
TRUNCATED_PATH = "b/<iframe src=x>.jpg"
DELETED_PATH = "c/deleted.jpg"  # after indexing
OVERWRITTEN_PATH = "c/overwritten.jpg"  # with text, after indexing
LATIN1_PATH = os.fsdecode(b"b/caf\xe9.jpg")
BIDI_OVERRIDE_PATH = "a/\u202egpj.jpg"
ROTATED_PATH = "a/rotated.jpg"
PRIVATE_METADATA = "Taken at home"
