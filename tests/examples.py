"""Run the examples of a page in the working directory."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.data import REPOSITORY_ROOT
from tests.spark_sessions import JVM_VARIABLES

SKIPPED_COMMANDS = {
    r"s3://bucket": "needs an outside cluster and bucket",
    r"^pip install": "tests/test_package.py installs the package",
    r"^\. \.venv/bin/activate": "the tests run in that environment",
    r"^cbir serve": "runs until it is interrupted, as in tests/server/test_safety.py",
    r"^scripts/test": "is what runs this test",
    r"^scripts/bench/run": "takes an hour, and rewrites the docs",
}
if not os.environ.get("CBIR_SLOW_EXAMPLES"):
    SKIPPED_COMMANDS |= {
        r"^spark-submit jobs/": "tests/executors/spark/test_launching.py submits the jobs",
        r"^scripts/demo --spark": "differs from scripts/demo only by spark-submit",
        r"^import cbir.spark$": "tests/spark/test_frames.py calls each of these functions",
        r"^scripts/package --environment": "installs a second copy of every dependency",
    }


def extract_examples(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text())


def is_skipped(code):
    return any(re.search(pattern, code, re.MULTILINE) for pattern in SKIPPED_COMMANDS)


def run_command(line, cli):
    arguments = shlex.split(line, comments=True)
    if arguments[0] == "cbir":  # in this process, to reuse its workers
        result = cli(*arguments[1:])
        assert result.exit_code == 0, f"{line}: {result.stderr}"
        return
    if arguments[0].startswith("scripts/"):
        arguments[0] = REPOSITORY_ROOT / arguments[0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        arguments, check=True, env=os.environ | JVM_VARIABLES | {"PATH": path, "DIST": os.getcwd()}
    )


def run_examples(page, cli):
    for language, text in extract_examples(page):
        if language == "python":
            if is_skipped(text):
                continue
            exec(compile(text, str(page), "exec"), variables := {})
            if "spark" in variables:  # or later tests' jobs would run on it
                variables["spark"].stop()
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if line and not is_skipped(line):
                run_command(line, cli)
