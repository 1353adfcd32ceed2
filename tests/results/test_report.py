"""End-to-end tests of `qfleet report`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import qfleet
from qfleet.config import pymarl_keys
from qfleet.results.api import load_metrics, report
from qfleet.results.loading import sacred
from qfleet.results.rendering import plots
from tests.cli.test_cli import invoke_cli
from tests.results.run_factories import PYMARL2_RUN, load_comparison, write_run, write_runs, write_sacred_run
from tests.support import requirements
from tests.support.cli import REPOSITORY_ROOT, SMALL_RUN_OVERRIDES

MARKUP_NAME = "<b>=1+1_%"
MARKUP_SUFFIX = r"[a](b)|*$\frac$*"


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    runs, output_directory = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("report")
    write_run(runs / MARKUP_NAME, "steps=1000", win_rate=0.5, returns=-3.0)
    write_run(runs / "=1+1", "steps=1000", "seed=1", win_rate=0.75)
    write_run(runs / "crashed", "steps=1000", "seed=2", status="failed", max_progress=0.5)
    write_sacred_run(runs / "old", name=MARKUP_NAME + MARKUP_SUFFIX)
    report(runs, out=output_directory)
    return output_directory


def test_page_is_self_contained_in_a_browser(report_directory, tmp_path):
    requirements.require_program("chromium")
    page_url = Path(shutil.copy(report_directory / "report.html", tmp_path)).as_uri()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, messages = browser.new_page(viewport={"width": 400, "height": 800}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(page_url)
        assert ([url for url in requests if not url.startswith("data:")], messages) == ([page_url], [])
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        scores = ["smac/2s3z", "25.0 (1)", "62.5 ± 17.7 (2 of 3)", "100.0", "100.0"]
        assert page.locator("#scores td").all_inner_texts() == scores
        assert "1 of 4 runs (failed: 1)" in page.locator("#warnings").inner_text()
        assert page.locator("#runs td:first-child").all_inner_texts() == [
            "crashed",
            MARKUP_NAME,
            "=1+1",
            "old",
        ]
        assert page.locator("b").count() == 0
        with page.expect_download() as download:
            page.get_by_role("link", name="curves-steps.pdf").click()
        assert download.value.path().read_bytes() == (report_directory / "curves-steps.pdf").read_bytes()


def test_special_characters_in_names_are_escaped(report_directory):
    with (report_directory / "runs.csv").open() as file:
        assert [row["run"] for row in csv.DictReader(file)] == [MARKUP_NAME, "'=1+1", "crashed", "old"]
    html = MarkdownIt().enable("table").render((report_directory / "table.md").read_text())
    assert f">pymarl:&lt;b&gt;=1+1_%{MARKUP_SUFFIX}</th>" in html
    escaped = r"\textless{}b\textgreater{}=1+1\_\%{[}a](b)\textbar{}{*}\$\textbackslash{}frac\${*}"
    assert f"Task & pymarl:{escaped} & qmix &" in (report_directory / "table.tex").read_text()


def test_pdf_plots_have_literal_names_and_no_type_3_fonts(report_directory):
    requirements.require_program("pdftotext")
    text = subprocess.check_output(["pdftotext", report_directory / "curves-steps.pdf", "-"], text=True)
    assert (MARKUP_NAME + MARKUP_SUFFIX in text, "excluded run" in text) == (True, True)
    assert b"/Type3" not in (report_directory / "curves-steps.pdf").read_bytes()


def test_cli_reports_a_real_run_without_importing_torch_or_user_code(tmp_path):
    overrides = *SMALL_RUN_OVERRIDES, "env=matrix/3x3", "runtime=serial", "steps=100", "eval.interval=30"
    summary = qfleet.train(*overrides, out=tmp_path / "runs" / "real", progress=False)
    assert load_metrics(summary["out"])["updates"].max() == summary["updates"]
    write_run(tmp_path / "runs" / "custom", "env=python/custom:Game")
    (tmp_path / "custom.py").write_text("raise SystemExit('imported')")
    program = (
        "import sys; from qfleet.cli import app; assert 'pandas' not in sys.modules; "
        "app(sys.argv[1:], standalone_mode=False); assert not {'torch', 'ray'} & set(sys.modules)"
    )
    argv = [sys.executable, "-c", program, "report", "runs", PYMARL2_RUN, "--metric", "test_return_mean"]
    process = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.endswith(f"The report is in {tmp_path}/report/report.html\n")
    with (tmp_path / "report" / "table.csv").open() as file:
        scores = {row["task"]: float(row["score"]) for row in csv.DictReader(file)}
    assert scores == {
        "matrix/3x3": summary["test_return_mean"],
        "pymarl/one_step_matrix_game": 12,
        "python/custom:Game": 10,
    }


def test_many_methods_and_tasks_are_split_across_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "MAX_METHODS", 2)
    monkeypatch.setattr(plots, "MAX_TASKS", 1)
    monkeypatch.setattr(plots, "_render_figure", lambda figure, name, _: (name, figure))
    write_runs(tmp_path, "", "algo=aeqmix", "algo=vdn", "env=smac/3m")
    assert [
        (name, figure.axes[0].get_title(), [text.get_text() for text in figure.legends[0].texts])
        for name, figure in plots.plot_learning_curves(load_comparison(tmp_path))[:3]
    ] == [
        ("curves-steps", "smac/2s3z", ["aeqmix", "qmix"]),
        ("curves-steps-2", "smac/3m", ["qmix"]),
        ("curves-steps-3", "smac/2s3z", ["vdn"]),
    ]


def test_report_replaces_only_files_of_the_previous_report(report_directory, tmp_path):
    output_directory = shutil.copytree(report_directory, tmp_path / "out")
    (output_directory / "user.png").write_text("user data")
    run = write_run(tmp_path / "run", status="failed")
    (run / "metrics.jsonl").unlink()
    assert report(run, out=output_directory).runs["status"].tolist() == ["failed"]
    assert [path.name for path in output_directory.glob("*.p[nd]?")] == ["user.png"]

    (output_directory / ".qfleet-report.json").write_text(json.dumps(["../run/config.yaml"]))
    (output_directory / "report.html").write_text("user data")
    with pytest.raises(qfleet.ConfigError, match=r"report\.html is not from a report"):
        report(run, out=output_directory)
    assert ((output_directory / "report.html").read_text(), (run / "config.yaml").exists()) == (
        "user data",
        True,
    )


def test_report_reads_from_and_writes_to_s3(bucket, tmp_path):
    write_run(tmp_path / "native", win_rate=0.75)
    write_sacred_run(tmp_path / "sacred")
    for path in tmp_path.glob("*/*"):
        bucket.put_object(Key=f"a sweep/{path.relative_to(tmp_path)}", Body=path.read_bytes())
    result = report("s3://runs/a sweep", "s3://runs/a sweep/native/", out="s3://runs/report", at_step="1k")
    assert result.runs[["run", "score"]].values.tolist() == [["native", 0.75], ["sacred", 0.25]]
    assert result.statistics["improvement"].tolist()[0] == 0
    assert b"pymarl:qmix" in bucket.Object("report/report.html").get()["Body"].read()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs nowhere", "No qfleet or sacred run was found under"),
        ("gs://bucket/runs", "a local directory or s3://"),
        ("runs --at-step 0", "Bad value for 'at_step'"),
        ("runs --at-step soon", "should be an integer"),
        ("runs --metric los", "Did you mean 'loss'"),
        ("runs --baseline qmx", "Did you mean 'qmix'"),
        ("runs --baseline qmix --at-step 1G", "All runs of the baseline 'qmix' are excluded"),
        ("runs --out runs/config.yaml", "is a file"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(write_run(tmp_path / "runs").parent)
    result = invoke_cli("report", *arguments.split())
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (tmp_path / "report").exists()


def test_pymarl_manual_maps_every_key_and_renamed_metric():
    rows = [
        line.split("|")[1:3]
        for line in (REPOSITORY_ROOT / "docs" / "pymarl.md").read_text().splitlines()
        if "|" in line
    ]
    for pymarl_name, qfleet_name in (pymarl_keys.PYMARL_KEY_MAP | sacred.METRIC_NAME_MAP).items():
        assert any(f"{pymarl_name}`" in left and f"`{qfleet_name}`" in right for left, right in rows), (
            pymarl_name
        )
