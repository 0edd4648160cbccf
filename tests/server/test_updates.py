"""The server follows the index and the duplicates, and the list of copies stays safe to delete."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

import cbir
from cbir.errors import CbirError
from cbir.server import state
from tests.photos import write_photo, write_photos
from tests.server.serving import run_server, wait_until

URLS = [
    "/api/search?indexed=a/000.jpg&columns=width&k=30",
    "/api/search?indexed=b/001.jpg&metric=jaccard",
    "/api/thumbnail?path=c/002.jpg",
    "/api/images?where=label=a",
    "/api/labels",
    "/api/clusters",
    "/api/info",
]


@pytest.fixture(autouse=True)
def frequent_refresh(monkeypatch):
    monkeypatch.setattr(state, "LOCAL_REFRESH_SECONDS", 0.02)


def test_no_request_fails_during_updates_and_vacuums(mutable_collection):
    source, index_directory = mutable_collection
    is_finished = Event()

    def send_requests(url):
        statuses = set()
        while not is_finished.wait(0.02):
            statuses.add(client.get(url).status_code)
        return statuses

    with run_server(index_directory) as client, ThreadPoolExecutor(len(URLS)) as pool:
        statuses = pool.map(send_requests, URLS)
        try:
            for step, options in enumerate([{}, {"retrain": True}, {"rebuild": True}]):
                write_photos(source, 2, first_seed=60 + 2 * step)
                cbir.build(source, index_directory, keep_days=0, **options)
            wait_until(lambda: client.get("/api/info").json()["images"] == 66)
        finally:
            is_finished.set()
        assert list(statuses) == [{200}] * len(URLS)
        assert client.get("/api/search?indexed=c/065.jpg").json()["hits"][0]["path"] == "c/065.jpg"


@pytest.mark.parametrize("url", URLS[:-1])
def test_vacuum_before_the_next_refresh_fails_no_request(mutable_collection, monkeypatch, url):
    monkeypatch.setattr(state, "LOCAL_REFRESH_SECONDS", 1000)
    source, index_directory = mutable_collection
    with run_server(index_directory) as client:
        assert client.get("/api/info").json()["snapshot"] == 1
        cbir.build(source, index_directory, retrain=True, keep_days=0)
        assert client.get(url).status_code == 200
        assert client.get(url).headers["cbir-snapshot"] == "2"


def test_unreadable_snapshot_leaves_the_open_one_served(mutable_collection, caplog):
    with run_server(mutable_collection[1]) as client:
        (mutable_collection[1] / "snapshots/2.json").write_text("{")
        wait_until(lambda: "cbir_refresh_failures_total 0.0" not in client.get("/metrics").text)
        assert client.get(URLS[0]).status_code == 200
        wait_until(lambda: client.get("/healthz").json() == {"status": "stale"})
    assert caplog.text.count("cannot check for updates") == 1


@pytest.fixture
def copies(tmp_path):
    """`photos`, in which each `N.jpg` has a copy, with their `index` and its duplicates `out`."""
    source = tmp_path / "photos"
    (source / "x").mkdir(parents=True)
    names = [
        *(f"x/{seed}.jpg" for seed in range(5)),
        "-rf copy.jpg",
        "x/two\nlines.jpg",
        os.fsdecode(b"x/caf\xe9.jpg"),
    ]
    for seed, name in enumerate(names):
        os.utime(write_photo(source / f"{seed}.jpg", seed), (1e9, 1e9))
        os.utime(shutil.copy(source / f"{seed}.jpg", source / name), (1.1e9, 1.1e9))
    cbir.build(source, tmp_path / "index")
    cbir.duplicates(tmp_path / "index", tmp_path / "out")
    return tmp_path


def test_list_has_only_paths_that_are_safe_to_delete(copies):
    source = copies / "photos"
    (source / "0.jpg").unlink()
    write_photo(source / "1.jpg", 50)
    (source / "x/2.jpg").write_bytes((source / "x/2.jpg").read_bytes()[::-1])
    with run_server(copies / "index", copies / "out") as client:
        response = client.post("/api/duplicates/paths", json={"keep": ["x/3.jpg"]})
        groups = client.get("/api/duplicates").json()["groups"]
        selection = {"keep": ["photos/x/3.jpg"]}
        assert client.post("/api/duplicates/paths", json=selection).status_code == 400
        assert client.post(
            "/api/duplicates/paths", json=selection | {"ignore_unknown": True}
        ).is_success
    assert sorted(response.content.splitlines()) == [
        b"./-rf copy.jpg",
        b"x/4.jpg",
        b"x/caf\xe9.jpg",
    ]
    assert (response.headers["cbir-listed"], response.headers["cbir-omitted"]) == ("3", "4")
    changed_paths = {file["path"] for group in groups for file in group["files"] if file["changed"]}
    assert changed_paths == {"0.jpg", "1.jpg", "x/2.jpg"}


def test_new_run_of_duplicates_is_served(copies):
    with run_server(copies / "index", copies / "out") as client:
        assert client.get("/api/duplicates").json()["total"] == 8
        cbir.duplicates(copies / "index", copies / "out", where="width < 0")
        wait_until(lambda: client.get("/api/duplicates").json()["total"] == 0)
        assert client.post("/api/duplicates/paths").text == ""


def test_unsuitable_duplicates_are_rejected(copies, small_collection):
    cbir.duplicates(small_collection[1], copies / "leaks", against=copies / "photos")
    for name, message in {
        "photos": "is not the output",
        "absent": "is not the output",
        "out": "another index",
        "leaks": "--against",
    }.items():
        with pytest.raises(CbirError, match=message):
            state.ServerState(cbir.Index(small_collection[1]), copies / name)
