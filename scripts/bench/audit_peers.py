"""Score images with cleanlab or cleanvision, in a Python environment that need not have cbir.

python audit_peers.py cleanlab INPUT.npz OUTPUT.json: INPUT has `paths`, `vectors` and `labels`
python audit_peers.py cleanvision DIRECTORY OUTPUT.json

OUTPUT maps each of cbir's score names to a score for each path, higher when worse.
"""

import json
import sys
from pathlib import Path

import numpy as np

type Scores = dict[str, dict[str, float]]


def run_cleanlab(input_file: str) -> Scores:
    from cleanlab import Datalab

    arrays = np.load(input_file)
    lab = Datalab({"label": arrays["labels"].tolist()}, label_name="label", verbosity=0)
    lab.find_issues(features=arrays["vectors"], issue_types={"label": {}, "outlier": {}})
    return {
        name: dict(zip(arrays["paths"].tolist(), -lab.issues[column], strict=True))
        for name, column in (("mislabel_score", "label_score"), ("outlier_score", "outlier_score"))
    }


def run_cleanvision(source_directory: str) -> Scores:
    from cleanvision import Imagelab

    lab = Imagelab(source_directory, verbose=False)
    lab.find_issues({"blurry": {}}, n_jobs=1, verbose=False)
    scores = lab.issues["blurry_score"].items()
    return {"blur_score": {str(Path(p).relative_to(source_directory)): -s for p, s in scores}}


if __name__ == "__main__":
    peer_name, input_location, output_file = sys.argv[1:]
    run_peer = {"cleanlab": run_cleanlab, "cleanvision": run_cleanvision}[peer_name]
    Path(output_file).write_text(json.dumps(run_peer(input_location)))
