import re
import runpy
from pathlib import Path

import pytest

import drawbar
import manual
import tiny
from drawbar.train import hookspecs as spec
from harness import ROOT
from manual_walk import walk


def page(name):
    return manual.read(f"docs/{name}")


def blocks(name, language):
    return manual.code(f"docs/{name}", language)


@pytest.mark.slow
def test_the_first_run_works_as_written():
    assert walk(page("first-run.md"), "docs/first-run.md")["result"].metrics["eval/dev/accuracy"] > 0.95
    assert Path("spirals.safetensors").exists()
    assert Path("runs/first/predictions.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```yaml\ntraining: {num_trian_steps: 3}\n```", "num_trian_steps"),
        ("<!-- test load: no data -->\n```yaml\noptimizer: {use: adamw, rate: 1}\n```", "optimizer.rate"),
        ("<!-- test load: no data -->\n```yaml\nschedule: cosin\n```", "no schedule named 'cosin'"),
        ("```yaml\noptimizer: {groups: {tail: {}}}\n```", "matches no parameter"),
        ("```yaml\ntraining: {artifact_mirror: 'memory://a'}\n```", "another machine"),
        ("```sh\ndrawbar run my_run.yaml training.sede=1\n```", "training.sede"),
        ("    drawbar run my_run.yaml --stop-at 1", "has no --stop-at"),
        ("    drawbar inspect runs/never_made", "not a run directory"),
        ("    echo a | grep b", "grep b"),
        ("```python\ndrawbar.Trainer(modle=None)\n```", "modle"),
        ("```python\ndef loss(model, batch):\n    return F.mse_loss\n```", "'F'"),
        ("<!-- test with: loss=page:loss -->\n```python\nloss = lambda model, batch: batch['z']\n```", "'z'"),
        ("<!-- test shows: my_run.yaml -->\n```yaml\nmodel: other\n```", "does not hold"),
        ("```rust\nfn main() {}\n```", "nothing tests rust"),
        ("<!-- test skip: -->\n```sh\nfalse\n```", "must read"),
        ("<!-- test elsewhere: conftest.py -->\n```sh\nfalse\n```", "does not read"),
        ("Use `drawbar trian CONFIG`.", "no command 'trian'"),
        ("Use `drawbar export RUN OUT [--ema]`.", "has no --ema"),
        ("Use `drawbar.LossResults`.", "not public"),
        ("Set `training.epochs`.", "no training.epochs"),
        ("    pip install . plugins/{losses,loses}/", "no plugins/loses"),
        ("    make dmeo", "make dmeo"),
    ],
)
def test_a_mistake_on_a_page_is_caught(markdown, complaint):
    def try_page():
        manual.check_mentions(markdown)
        walk(markdown, "wrong.md")

    with pytest.raises(Exception, match=complaint):
        try_page()


def test_the_callback_of_the_hooks_page_ends_a_run_across_a_resume():
    Path("patience.py").write_text(*blocks("hooks.md", "python"))
    for stop_after in (2, None):
        callback = runpy.run_path("patience.py")["Patience"]()
        validation = {"dev": {"evaluate": lambda model: {"loss": 1}}}
        trainer = tiny.trainer(
            9, {"eval_every_n": 1, "save_dir": "run"}, validation_data=validation, callbacks=[callback]
        )
        result = trainer.fit(stop_after=stop_after)
    assert (result.step, result.finished) == (4, True)


def test_the_reference_pages_miss_no_hook_or_member():
    assert all(hook.__doc__ for name, hook in vars(spec).items() if name.startswith("on_"))
    assert "hookspecs.py)" in page("hooks.md")
    for name in vars(drawbar.Step):
        assert name.startswith("_") or re.search(f"[`.]{name}[`(]", page("updates.md"))
    for name in vars(drawbar.Run):
        assert name.startswith("_") or re.search(f"`{name}[`(]", page("hooks.md"))


@pytest.mark.parametrize("name", manual.PAGES)
def test_links_between_pages_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.read(name)):
        linked = (ROOT / name).parent / target if target else ROOT / name
        assert linked.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
