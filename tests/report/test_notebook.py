import json
import os
import subprocess
import sys

from tests.report.file_names import INJECTION_PATH

# cbir detects IPython at import time, so this runs in a new process.
IPYTHON_SCRIPT = """
import json, sys
import pyarrow as pa
from IPython import InteractiveShell

def format_html(table):
    return shell.display_formatter.format(table)[0]["text/html"]

shell = InteractiveShell.instance()
shell.display_formatter.formatters["text/html"].for_type(pa.Table, lambda _: "previous formatter")
shell.user_ns["location"], shell.user_ns["query"] = sys.argv[1:]
shell.run_cell("import cbir; hits = cbir.Index(location).search(open(query, 'rb').read(), 3)")
hits = shell.user_ns.pop("hits")
result = {"hits_html": format_html(hits), "copy_html": format_html(pa.table(hits.to_pydict()))}
result["is_plain_table"] = type(hits) is pa.Table and not hits.schema.metadata
del hits
result["retained_count"] = len(sys.modules["cbir.report.notebook"]._searches_by_table_id)
print(json.dumps(result))
"""


def test_only_the_hit_table_displays_as_thumbnails(open_html, index, source_directory, tmp_path):
    arguments = [index.snapshot.directory.location, source_directory / INJECTION_PATH]
    command = [sys.executable, "-c", IPYTHON_SCRIPT, *arguments]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    result = json.loads(subprocess.check_output(command, env=environment))
    fragment = result.pop("hits_html")
    assert result == {
        "copy_html": "previous formatter",
        "is_plain_table": True,
        "retained_count": 0,
    }

    assert "popover" not in fragment
    tab = open_html(f"<meta charset=utf-8>{fragment}")
    assert tab.locator(".thumbnail:not(.placeholder)").count() >= 3
    assert tab.locator(".query .thumbnail:not(.placeholder)").count() == 1
    assert INJECTION_PATH in tab.locator(".name").all_text_contents()
    selectors = tab.evaluate("[...document.styleSheets[0].cssRules].map(r => r.selectorText)")
    assert all(selector.strip().startswith(".cbir") for selector in ",".join(selectors).split(","))
