import csv
import hashlib
import statistics
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats

import trainkit
from trainkit.runs.locate import list_runs
from trainkit.studies.compare import compare
from trainkit.studies.significance import welch_p_value


def finished(config, seed, val_loss, state="completed", name="a", **metrics):
    with trainkit.Run(name, config, seed=seed) as run:
        for step in range(1, 6):
            run.log(step=step, loss=val_loss + 2 / step, val_loss=val_loss + (5 - step) / 10, **metrics)
        run.finish(state)


@pytest.fixture
def study():
    for lr, values in {0.3: [2.0, 2.1, 2.2], 0.1: [1.0, 1.1, 1.2], 0.2: [1.05, 1.15, 1.25], 0.4: [1.5]}.items():
        for seed, value in enumerate(values):
            finished({"optim": {"lr": lr, "clip": 1}, "seed": seed}, seed, value, val_acc=lr)


def test_seeds_are_grouped_ranked_and_judged(study, cli):
    report = cli("compare", "--json").json
    assert (report["keys"], report["warnings"]) == (["optim.lr"], [])
    assert [(g["settings"]["optim.lr"], g["mean"], g["std"], g["count"], g["verdict"]) for g in report["groups"]] == [
        (0.1, pytest.approx(1.1), pytest.approx(0.1), 3, "best"),
        (0.2, pytest.approx(1.15), pytest.approx(0.1), 3, "within noise"),
        (0.4, 1.5, None, 1, "too few seeds to tell"),
        (0.3, pytest.approx(2.1), pytest.approx(0.1), 3, "worse"),
    ]
    assert cli("compare", "--metric", "val_acc", "--json").json["groups"][0]["settings"] == {"optim.lr": 0.4}
    assert "not significant with 3 seeds (p = 0.57)" in cli("compare").out  # t = 0.612 at 4 degrees of freedom
    assert "Did you mean val_acc" in cli("compare", "--metric", "valacc", status=2).err
    assert [row["optim.lr"] for row in csv.DictReader(cli("compare", "--csv").out.splitlines())] == [
        "0.1",
        "0.2",
        "0.4",
        "0.3",
    ]


def test_the_terminal_gets_a_table_and_curves_that_end_in_rank_order(study, cli):
    printed = cli("compare").out
    assert "clip" not in printed
    curves = [line for line in printed.splitlines() if " |" in line]
    assert [line[-1] for line in curves if len(line) == max(map(len, curves))][:2] == ["4", "3"]
    assert curves[-1].endswith("1")


def test_the_p_value_is_that_of_students_t():
    # Two samples of three with standard deviation 1: the standard error is 0.8165; t at 4 degrees of freedom is 2.776.
    assert welch_p_value([0, 1, 2], [2.26, 3.26, 4.26]) > 0.05 > welch_p_value([0, 1, 2], [2.27, 3.27, 4.27])
    assert welch_p_value([1, 1], [1, 1]) == 1
    assert welch_p_value([1, 1], [2, 2]) == 0


@pytest.mark.parametrize(
    ("freedom", "critical"), [(1, 12.706), (2, 4.303), (5, 2.571), (20, 2.086), (30, 2.0423), (120, 1.9799)]
)
def test_p_is_5_percent_at_the_tabulated_t(freedom, critical):
    varying = list(range(freedom + 1))  # against a constant sample, Welch's test has len - 1 degrees of freedom
    constant = statistics.mean(varying) + critical * statistics.stdev(varying) / len(varying) ** 0.5
    assert welch_p_value(varying, [constant, constant]) == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize(
    ("ours", "verdict", "oracle"),
    [
        ({0: 1.06, 1: 1.14, 2: 1.25}, "worse", lambda ours: stats.ttest_rel(ours, [1.0, 1.1, 1.2])),
        ({1: 1.151, 2: 1.25}, "worse", lambda ours: stats.ttest_rel(ours, [1.1, 1.2])),
        ({2: 1.06, 3: 1.16, 4: 1.26}, "within noise", lambda ours: stats.ttest_ind(ours, [1.0, 1.1, 1.2])),
        ({1: 1.08, 2: 1.181}, "within noise", lambda ours: stats.ttest_rel(ours, [1.1, 1.2])),
    ],
    ids=["shared", "some of them", "mostly others", "ahead on the shared ones"],
)
def test_shared_seeds_are_compared_in_pairs(ours, verdict, oracle):
    for name, values in (("base", {0: 1.0, 1: 1.1, 2: 1.2}), ("idea", ours)):
        for seed, value in values.items():
            finished({"kind": name}, seed, value)
    idea = compare(list_runs(), "val_loss").groups[1]
    assert (idea.verdict, idea.p_value) == (verdict, pytest.approx(oracle(list(ours.values())).pvalue))


def test_a_repeated_seed_and_an_unfinished_run_are_not_counted(cli):
    for seed, state in [(0, "completed"), (0, "completed"), (1, "paused")]:
        finished({}, seed, 1.0 + seed, state)
    [group] = cli("compare", "--json").json["groups"]
    assert (group["mean"], group["std"], group["count"]) == (1.0, None, 1)
    assert "(1 paused)" in cli("compare").out


def test_other_data_tokenizers_and_code_are_called_out(tiny, cli):
    def verdict(*runs, metric="val_loss"):
        report = cli("compare", *(run.run_dir for run in runs), "--metric", metric, "--json").json
        return report["keys"], report["groups"][-1]["verdict"], " ".join(report["warnings"])

    base, byte = trainkit.train(tiny), trainkit.train(tiny, ["data.tokenizer=byte"])
    assert verdict(base, byte)[:2] == (["data.tokenizer"], "not comparable")
    assert verdict(base, byte, metric="val_bits_per_byte")[1:] == ("too few seeds to tell", "")
    Path("moved.txt").write_bytes(Path("input.txt").read_bytes())
    assert verdict(base, trainkit.train(tiny, ["data.path=moved.txt", "seed=1"])) == ([], "best", "")
    Path("input.txt").write_bytes(Path("input.txt").read_bytes()[30:])
    keys, judged, warning = verdict(base, trainkit.train(tiny))
    assert (keys, judged, "different data" in warning) == (["data"], "not comparable", True)
    versions = []
    for comment in ("# one", "# two"):
        Path("m.py").write_text(
            f"import torch\ndef build(vocab_size): return torch.nn.Embedding(vocab_size, vocab_size) {comment}"
        )
        versions.append(trainkit.train(tiny, ["model.kind=m.py:build"]))
    assert "The code differs" in verdict(*versions)[2]


def test_plots_are_images_or_one_page_in_which_text_stays_text(study, cli):
    finished({"optim": {"lr": "<script>$x^$", "clip": "=1+1"}}, 0, 3.0)
    cli("compare", "--plot", "out/a.png")
    assert len(Image.open("out/a.png").convert("RGB").getcolors(10**6)) > 100
    cli("compare", "--plot", "a.html")
    page = Path("a.html").read_text("utf-8")
    assert (page.count("<svg"), "<script" in page, "<td>&lt;script&gt;" in page, "src=" in page) == (
        4,
        False,
        True,
        False,
    )
    assert "'=1+1" in cli("compare", "--csv").out
    assert ".png" in cli("compare", "--plot", "a.doc", status=2).err


def test_the_report_gives_verdicts_with_their_evidence(study, cli):
    cli("compare", "--plot", "report.html")
    page = Path("report.html").read_text("utf-8")
    assert "The best is optim.lr=0.1, with val_loss 1.1000 (the mean of 3 seeds, from 1.0000 to 1.2000)." in page
    assert "That is 0.0500 behind, which chance could explain (p = 0.57)" in page
    assert "That is 0.4000 behind, but one seed cannot show" in page
    assert "It is worse by 1.0000, which chance is unlikely to explain (p &lt; 0.001)." in page
    assert "<td>optim.lr</td><td>0.1</td><td>0.1, 0.2, 0.3, 0.4</td>" in page


def test_the_report_names_the_data_and_the_command(tiny, cli, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/bin/trainkit", "run", "tiny.yaml"])
    trainkit.train(tiny)
    cli("compare", "--plot", "report.html")
    page, text = Path("report.html").read_text("utf-8"), Path("input.txt").read_bytes()
    assert f"input.txt ({len(text):,} bytes, SHA-256 {hashlib.sha256(text).hexdigest()[:16]})" in page
    assert "<pre>trainkit run tiny.yaml</pre>" in page and "validation tokens" in page and str(Path.cwd()) not in page


def test_a_markdown_renderer_shows_each_cell_as_its_text(study, cli):
    finished({"optim": {"lr": "a|*b* _c_ <i>[d](e)`", "clip": 1}}, 0, 3.0)
    rendered = MarkdownIt().enable("table").render(cli("compare", "--markdown").out)
    assert rendered.count("<tr>") == 6 and ">val_loss</th>" in rendered
    assert "<td>a|*b* _c_ &lt;i&gt;[d](e)`</td>" in rendered
    assert "Choose one" in cli("compare", "--markdown", "--json", status=2).err


def test_a_prefix_takes_in_all_its_runs(cli):
    for name in ("alpha", "alps", "beta"):
        finished({"name_": name}, 0, 1.0, name=name)
    assert len(cli("compare", "al", "--json").json["groups"]) == 2


def test_a_run_whose_learning_rate_a_resume_changed_is_not_grouped_with_its_last_config(tiny, cli):
    trainkit.resume(trainkit.train(tiny, ["optim.lr=1e-5"], stop_at=18), ["optim.lr=1e-2"])
    trainkit.resume(trainkit.train(tiny, ["seed=1"], stop_at=18))
    trainkit.train(tiny, ["seed=2"])
    groups = cli("compare", "--json").json["groups"]
    assert [(one["settings"]["optim.lr"], one["count"]) for one in groups] == [(0.01, 2), ("1e-05, 0.01 from 18", 1)]


def test_a_script_that_is_reopened_with_another_config_says_and_records_it(cli, capsys):
    finished({"lr": 1}, 0, 1.0)
    for lr in (1, 2):
        with trainkit.Run("a", {"lr": lr}, resume_id="a"):
            assert capsys.readouterr().err == ("change lr: 1 -> 2\n" if lr == 2 else "")
    finished({"lr": 2}, 1, 3.0)
    assert [one["settings"] for one in cli("compare", "--json").json["groups"]] == [{"lr": "1, 2 from 5"}, {"lr": 2}]
