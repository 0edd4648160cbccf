import csv
import io

import pytest

import cbir
from cbir import __version__
from cbir.cli.options import OutputFormat
from cbir.cli.output import print_rows
from tests import stored
from tests.data import require_dataset


def test_search_returns_the_label_of_the_query(cli, wang_index):
    query = str(require_dataset("wang") / "buses/300.jpg")
    rows = cli("search", wang_index, query, "--format", "json").rows
    assert rows[0] == {
        "query": query,
        "rank": 1,
        "path": "buses/300.jpg",
        "label": "buses",
        "distance": 0,
    }
    assert [row["label"] for row in rows] == ["buses"] * 20
    table = cli("search", wang_index, query, "-k", 2).stdout.splitlines()
    assert [line.split()[:2] for line in table] == [
        ["rank", "path"],
        ["1", "buses/300.jpg"],
        ["2", rows[1]["path"]],
    ]


def test_flags_override_the_config_file(cli, small_collection, tmp_path):
    (tmp_path / "c.toml").write_text('[search]\nk = 3\nmetric = "manhattan"\nwhere = "label = b"')
    query = str(small_collection[0] / "a/000.jpg")
    rows = cli(
        "search",
        small_collection[1],
        query,
        "--config",
        tmp_path / "c.toml",
        "-k",
        5,
        "--probes",
        "ALL",
        "--format",
        "json",
    ).rows
    expected = cbir.Index(small_collection[1]).search(
        query, 5, metric="manhattan", where="label = b"
    )
    assert rows == expected.to_pylist()


@pytest.mark.parametrize(
    "flags",
    ["--like A B --unlike C", "--like A --unlike C --like B", "--unlike=C --like A B"],
)
def test_like_and_unlike_take_several_images(cli, small_collection, flags):
    names = {"A": "b/001.jpg", "B": "c/002.jpg", "C": "a/003.jpg"}
    query = str(small_collection[0] / "a/000.jpg")
    arguments = [flag.replace(flag[-1], names.get(flag[-1], flag[-1])) for flag in flags.split()]
    expected = cbir.Index(small_collection[1]).search(
        query, like=[names["A"], names["B"]], unlike=names["C"]
    )
    assert (
        cli("search", small_collection[1], query, *arguments, "--format", "json").rows
        == expected.to_pylist()
    )


def test_each_command_prints_json(cli, mutable_collection):
    source, index = mutable_collection

    def run_json(*arguments):
        return cli(*arguments, "--format", "json").rows

    info = {"snapshot": 1, "images": 60, "clusters": 8, "features": "rich", "skipped": 0}
    assert run_json("info", index, "--verify")[0].items() >= info.items()
    paths = [row["path"] for row in run_json("info", index, "--files") if row["table"] == "vectors"]
    assert paths == list(map(str, stored.list_table_files(index, "vectors")))
    query = str(source / "c/002.jpg")
    assert run_json("classify", index, query, "-k", 1) == [
        {"query": query, "label": "c", "share": 1}
    ]
    (evaluation,) = run_json("evaluate", index, "--at", "1,60")
    assert evaluation["precision"] == pytest.approx({"1": 1, "60": 1 / 3})
    assert evaluation["recall"] == pytest.approx({"1": 1 / 20, "60": 1})
    assert set(evaluation["per_label"]) == set("abc")
    assert run_json("rollback", index, 1)[0]["snapshot"] == 2
    assert [row["action"] for row in run_json("history", index)] == ["build", "rollback to 1"]
    assert run_json("info", index, "--snapshot", 1)[0]["snapshot"] == 1
    assert run_json("vacuum", index, "--keep-days", 0)[0]["snapshots"] == 1
    assert cli("--version").stdout == f"cbir {__version__}\n"


def test_evaluate_prints_a_row_per_label_and_the_mean(cli, small_collection):
    lines = [
        line.split()
        for line in cli("evaluate", small_collection[1], "--at", "1,60").stdout.splitlines()
    ]
    assert lines[:5] == [
        ["label", "P@1", "P@60"],
        *([name, "1.0000", "0.3333"] for name in ("a", "b", "c", "mean")),
    ]


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("index nowhere new", 1, "nowhere"),
        ("index nowhere index", 1, "--allow-removals"),
        ("index notes new", 1, "has no images"),
        ("index notes index", 1, "--allow-removals"),
        ("index photos notes", 1, "holds other files, such as a.txt"),
        ("index photos notes/a.txt", 1, "is a file"),
        ("index photos/a/000.jpg new", 1, "is a file"),
        ("index photos new --features sift", 2, "'sift'"),
        ("index photos new --clusters 0", 2, "clusters is 0"),
        ("index photos new --metadata none.csv", 1, "none.csv"),
        ("index photos new --metadata notes/a.txt", 1, "'path'"),
        ("index photos new --vectors", 1, "no Parquet"),
        ("index photos index --features classic", 1, "--rebuild"),
        ("index photos hdfs://host/new", 2, "not supported"),
        ("index photos new --workers 0", 2, "workers is 0"),
        ("index photos new --workers 2 --master local", 2, "local executor"),
        ("index photos new --remote sc://a --master local", 2, "give one"),
        ("batch index nowhere new", 1, "nowhere"),
        ("batch index notes new", 1, "has no images"),
        ("batch index photos notes", 1, "holds other files"),
        ("batch index photos index", 1, "holds other files"),
        ("batch index photos new -k 0", 2, "k is 0"),
        ("search photos photos/a/000.jpg", 1, "not a cbir index"),
        ("search notes/a.txt photos/a/000.jpg", 1, "not a cbir index"),
        ("search index none.jpg", 1, "none.jpg"),
        ("search index notes/a.txt", 1, "a.txt"),
        ("search index photos", 1, "photos"),
        ("search index photos/a/000.jpg -k 0", 2, "k is 0"),
        ("search index photos/a/000.jpg -k many", 2, "integer"),
        ("search index photos/a/000.jpg --probes 0", 2, "probes"),
        ("search index photos/a/000.jpg --metric hamming", 2, "euclidean"),
        ("search index photos/a/000.jpg --where colour=red", 2, "label"),
        ("search index photos/a/000.jpg --config none.toml", 2, "none.toml"),
        ("search index photos/a/000.jpg --snapshot 2", 2, "does not exist"),
        ("search index photos/a/000.jpg --p 1", 2, "--metric minkowski"),
        ("search index photos/a/000.jpg --alpha 1", 2, "--rerank regions"),
        ("search index", 2, "IMAGE"),
        ("evaluate index --at 5,x", 2, "--at"),
        ("evaluate index --at 0", 2, "cut-off is 0"),
        ("vacuum photos", 1, "not a cbir index"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_nothing(
    cli, mutable_collection, tmp_path, monkeypatch, command, exit_code, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("not an image")
    before = stored.read_tree(tmp_path)
    result = cli(*command.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (exit_code, "", 1)
    assert message in result.stderr
    assert stored.read_tree(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_file_names_are_escaped(capsys):
    rows = [{"path": name, "n": -1.5} for name in ("=1+1.jpg", "[bold]\x1b[31m\n.jpg", "@a,b")]
    print_rows(rows, ["path", "n"], OutputFormat.csv)
    cells = list(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert cells[1:] == [["'=1+1.jpg", "-1.5"], [rows[1]["path"], "-1.5"], ["'@a,b", "-1.5"]]
    print_rows(rows, ["path"], OutputFormat.table)
    assert capsys.readouterr().out.splitlines()[2] == r"[bold]\x1b[31m\n.jpg"
