import sys

from cbir.cli import display


def report_progress(monkeypatch, capsys):
    clock = iter(range(0, 10**6, 20))
    monkeypatch.setattr(display, "monotonic", lambda: next(clock))
    with display.open_progress() as progress:
        progress.start_step("Describing images", 4000)
        progress.set_completed(1200)
        progress.report_warning("[bold]odd")
    return capsys.readouterr().err


def test_log_gets_plain_lines_with_the_rate_and_remaining_time(monkeypatch, capsys):
    assert report_progress(monkeypatch, capsys).splitlines() == [
        "Describing images (4,000)",
        "Describing images: 1,200/4,000, 20/s, 2 min 20 s left",
        "warning: [bold]odd",
    ]


def test_terminal_gets_a_bar_and_a_check_mark(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    output = report_progress(monkeypatch, capsys)
    assert all(text in output for text in ("━", "✓", "4,000 at", "[bold]odd"))
