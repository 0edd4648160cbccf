"""Each route, against the command or the files."""

import io
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import cbir
from tests.containers import create_photo_members, write_container
from tests.photos import generate_photo, write_photo
from tests.server.serving import IMAGE_COUNT, INJECTION_PATH, PRIVATE_METADATA, run_server


def open_picture(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "image/jpeg")
    return Image.open(io.BytesIO(response.content))


def list_flags(options):
    pairs = ((name, each) for name, value in options.items() for each in np.ravel(value))
    return [f"--{name.replace('_', '-')}={value}" for name, value in pairs]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("search", {}),
        ("search", {"k": 7, "offset": 5, "columns": "rating,date_taken", "max_distance": 1.5}),
        ("search", {"where": ["label != b", "width >= 120"], "crop": "10,10,200,150"}),
        ("search", {"like": ["a/006.jpg", "b/007.jpg"], "unlike": "c/008.jpg", "rerank": "none"}),
        ("search", {"metric": "minkowski", "p": 1.5, "probes": 2}),
        ("search", {"rerank": "regions", "probes": "all", "alpha": 0.2}),
        ("match", {"columns": "width"}),
        ("match", {"where": "label = c", "crop": "10,10,200,150"}),
    ],
)
def test_hits_equal_those_of_the_command(client, collection, cli, monkeypatch, command, options):
    monkeypatch.chdir(collection)
    arguments = command, "index", "--format=json", *list_flags(options)
    files = {"image": ("query.jpg", (collection / "query.jpg").read_bytes())}
    response = client.post(f"/api/{command}", params=options, files=files)
    assert response.json() == {"hits": cli(*arguments, "query.jpg").rows}
    response = client.get(f"/api/{command}", params=options | {"indexed": "a/000.jpg"})
    assert response.json() == {"hits": cli(*arguments, "--indexed", "a/000.jpg").rows}
    assert response.json()["hits"]


def test_info_discloses_no_location(client, collection):
    info = client.get("/api/info").json()
    assert info.items() >= (cbir.Index(collection / "index").info() | {"source": "photos"}).items()
    assert (info["name"], info["text"], info["duplicates"], info["columns"]["rating"]) == (
        "index",
        False,
        True,
        "int64",
    )


def test_pages_of_images_list_each_once(client, collection):
    pages = [
        client.get("/api/images", params={"k": 30, "offset": offset}).json()
        for offset in (0, 30, 60)
    ]
    files = (collection / "photos").rglob("*.jpg")
    expected = sorted(str(file.relative_to(collection / "photos")) for file in files)
    assert sorted(image["path"] for page in pages for image in page["images"]) == expected
    assert pages[0]["total"] == IMAGE_COUNT
    filtered = client.get(
        "/api/images", params={"where": "label = b", "offset": 2, "k": 100}
    ).json()
    assert [image["path"] for image in filtered["images"]] == [
        p for p in expected if p[:2] == "b/"
    ][2:]


def test_labels_and_clusters_count_their_images(client, collection):
    counts = Counter(file.parent.name for file in (collection / "photos").rglob("*.jpg"))
    labels = client.get("/api/labels").json()["labels"]
    assert [(each["label"], each["images"]) for each in labels] == sorted(counts.items())
    assert all(each["path"].startswith(each["label"] + "/") for each in labels)
    assert client.get("/api/labels", params={"contains": "OPI"}).json()["total"] == 1
    clusters = client.get("/api/clusters").json()["clusters"]
    sizes = [each["images"] for each in clusters]
    assert (sum(sizes), sizes) == (IMAGE_COUNT, sorted(sizes, reverse=True))
    for cluster in clusters:
        (file,) = (collection / f"index/vectors/cluster={cluster['cluster']}").iterdir()
        images = client.get("/api/images", params={"cluster": cluster["cluster"], "k": 100}).json()[
            "images"
        ]
        assert [image["path"] for image in images] == pq.read_table(file)["path"].to_pylist()
        assert cluster["path"] in [image["path"] for image in images]


def test_image_has_every_column(client):
    image = client.get("/api/image", params={"path": "c/rotated.jpg"}).json()
    expected = {"width": 400, "height": 600, "date_taken": "2024-06-30T14:05:00", "rating": None}
    assert image.items() >= expected.items()


def test_pictures_are_upright_and_have_no_metadata(client, collection):
    content = (collection / "photos/c/rotated.jpg").read_bytes()
    assert PRIVATE_METADATA.encode() in content
    upload = client.post("/api/thumbnail", params={"size": 300}, files={"image": content})
    assert (upload.headers["cbir-width"], upload.headers["cbir-height"]) == ("400", "600")
    thumbnails = [
        client.get("/api/thumbnail", params={"path": "c/rotated.jpg", "size": size})
        for size in (300, 4096)
    ]
    for response, size in zip(
        [upload, *thumbnails], [(200, 300), (200, 300), (400, 600)], strict=True
    ):
        picture = open_picture(response)
        assert (picture.size, [marker for marker, _ in picture.applist]) == (size, ["APP0"])
        assert picture.getpixel((50, 50)) == pytest.approx((255, 0, 0), abs=5)


def test_thumbnail_is_revalidated_by_its_etag(client):
    parameters = {"path": INJECTION_PATH}
    headers = {"If-None-Match": client.get("/api/thumbnail", params=parameters).headers["etag"]}
    assert client.get("/api/thumbnail", params=parameters, headers=headers).status_code == 304
    assert (
        client.get("/api/thumbnail", params=parameters | {"size": 64}, headers=headers).status_code
        == 200
    )


def test_file_that_changed_after_indexing_is_not_served(mutable_collection, tmp_path):
    source, index_directory = mutable_collection
    cbir.build(source, index_directory)
    (source / "b/001.jpg").unlink()
    (source / "a/000.jpg").unlink()
    (source / "a/000.jpg").symlink_to(write_photo(tmp_path / "secret.jpg", 500))
    with run_server(index_directory) as client:
        for seed, path in enumerate(["a/000.jpg", "b/001.jpg"]):
            response = client.get("/api/thumbnail", params={"path": path, "size": 120})
            assert (response.headers["cbir-source"], response.headers.get("etag")) == (
                "index",
                None,
            )
            assert (
                np.abs(np.asarray(open_picture(response), int) - generate_photo(seed)).mean() < 12
            )
            assert (
                client.get("/api/search", params={"indexed": path, "crop": "0,0,50,50"}).status_code
                == 409
            )
        assert (
            client.get(
                "/api/difference", params={"path": "c/002.jpg", "other": "a/000.jpg"}
            ).status_code
            == 409
        )


def test_members_of_containers_are_served_and_reviewed(tmp_path):
    members = create_photo_members(range(4))
    write_container(tmp_path / "shards/a.tar", members | {"copy.jpg": members["002.jpg"]})
    cbir.build(tmp_path / "shards", tmp_path / "index", containers=True)
    cbir.duplicates(tmp_path / "index", tmp_path / "out")
    with run_server(tmp_path / "index", tmp_path / "out") as client:
        picture = open_picture(client.get("/api/thumbnail", params={"path": "a.tar/001.jpg"}))
        assert np.abs(np.asarray(picture, int) - generate_photo(1)).mean() < 8
        assert client.post("/api/duplicates/paths").text == "a.tar/copy.jpg\n"


def test_index_of_vectors_is_searched_by_id(tmp_path):
    table = pa.table({"id": ["a", "b", "c"], "vector": [[0.0, 0], [3, 4], [6, 8.5]]})
    pq.write_table(table, tmp_path / "vectors.parquet")
    cbir.build(tmp_path / "vectors.parquet", tmp_path / "index", vectors=True, workers=1)
    with run_server(tmp_path / "index") as client:
        assert [hit["path"] for hit in client.get("/api/search?indexed=b").json()["hits"]] == [
            "b",
            "a",
            "c",
        ]
        assert client.get("/api/labels").json() == {"labels": [], "total": 0}
        assert client.get("/api/clusters").json()["total"] > 0
        for url in (
            "/api/thumbnail?path=a",
            "/api/match?indexed=a",
            "/api/search?text=a",
            "/api/duplicates",
        ):
            response = client.get(url)
            assert (response.status_code, str(tmp_path) in response.text) == (409, False)


def test_index_in_a_bucket_is_served(small_collection, measure_requests):
    def search_index(location):
        with run_server(location) as client:
            return [
                client.get(f"/api/{url}").json()
                for url in ("search?indexed=a/000.jpg", "labels", "images")
            ]

    assert measure_requests(small_collection[1], search_index)[0] == search_index(
        small_collection[1]
    )


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("/api/search", 400, "nothing to search for"),
        ("/api/match", 400, "nothing to match"),
        ("/api/search?indexed=a/000.jpg&k=1001", 400, "k is '1001'"),
        ("/api/search?indexed=a/000.jpg&offset=10001", 400, "offset is '10001'"),
        ("/api/search?indexed=a/000.jpg&were=x", 400, "unknown parameter 'were'"),
        ("/api/search?indexed=a/000.jpg&where=colour=red", 400, "unknown column 'colour'"),
        ("/api/search?indexed=a/000.jpg&crop=0,0,999,9", 400, "has 320 × 240 pixels"),
        ("/api/search?indexed=a/000.jpg&metric=minkowski&p=nan", 400, "p is 'nan'"),
        ("/api/search?indexed=absent.jpg", 404, "not in the index"),
        ("/api/search?text=a+bus", 409, "cannot compare words"),
        ("/api/images?cluster=999", 400, "cluster is 999"),
        ("/api/thumbnail", 400, "`path` is required"),
        ("/api/absent", 404, "Not Found"),
        ("/docs", 404, "Not Found"),
        ("/api/duplicates/paths", 405, "Method Not Allowed"),
    ],
)
def test_error_is_json_with_its_status(client, url, status, message):
    response = client.get(url)
    assert response.status_code == status
    assert message in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"files": {"image": b"not an image"}}, 422, "cannot read the image"),
        ({"files": {"image": b""}}, 422, "empty"),
        ({"files": {"file": b"x"}}, 400, "in the field `image`"),
        ({"content": b"\xff\xd8\xff"}, 400, "in the field `image`"),
        ({"data": {"image": "/etc/hostname"}}, 400, "in the field `image`"),
        ({"files": {"image": b"x"}, "data": {"k": "5"}}, 400, "unknown form field 'k'"),
    ],
)
def test_invalid_upload_is_refused(client, body, status, message):
    response = client.post("/api/search", **body)
    assert response.status_code == status
    assert message in response.json()["detail"]


def test_wrong_method_lists_the_allowed_ones(client):
    assert client.delete("/api/search").headers["allow"] == "GET, POST"


def test_storage_failure_names_no_file(mutable_collection, caplog):
    with run_server(mutable_collection[1]) as client:
        shutil.rmtree(mutable_collection[1] / "vectors")
        response = client.get("/api/images")
    assert (response.status_code, "cluster=" in response.text) == (503, False)
    assert "is missing" in caplog.text


def test_metrics_count_requests_by_route(small_collection):
    with run_server(small_collection[1]) as client:
        for url in (
            "/api/search?indexed=a/000.jpg",
            "/api/search?indexed=b/001.jpg",
            "/api/search",
            "/a",
            "/b",
        ):
            client.get(url)
        assert client.get("/healthz").json() == {"status": "ok"}
        families = text_string_to_metric_families(client.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["cbir_requests_total", "/api/search", "200"] == 2
    assert values["cbir_requests_total", "/api/search", "400"] == 1
    assert values["cbir_requests_total", "other", "404"] == 2
    assert values["cbir_request_duration_seconds_count", "/api/search"] == 3
    assert (values["cbir_images",], values["cbir_snapshot",]) == (60, 1)
