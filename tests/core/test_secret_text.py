import hashlib
import json
import logging
from pathlib import Path

import pytest
from click.testing import CliRunner

import drawbar
import tiny
from drawbar.base.secret_text import is_secret, masked
from drawbar.cli.main import main
from drawbar.components.signature import Signature
from drawbar.config.origin import Origin
from harness import ROOT

TOY = ROOT / "tests/support/toy/toy.yaml"
SECRET = "correct-horse"


def stored():
    return b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file()).decode("latin-1")


@pytest.mark.parametrize("name", ["PGPASSWORD", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "apiKey", "token", "DB_PASS"])
def test_names_of_secrets(name):
    assert is_secret(name, "abc")


@pytest.mark.parametrize(
    "name", ["TARGET_KEY", "eos_token", "EOS_TOKEN", "TOKENIZER", "key", "password_column", "author", "PWD"]
)
def test_names_of_settings(name):
    assert not is_secret(name, "some_value")


@pytest.mark.parametrize(
    "text",
    [
        "ftp://me:{}@host/data",
        "https://{}@host/repo",
        "https://host/a.tar?X-Amz-Date=1&X-Amz-Signature={}",
        "https://host/a.tar?page=2&access_token={}",
        'pipe:curl -H "Authorization: Bearer {}" https://host/a.tar',
        "pipe:curl -H 'X-Api-Key: {}' https://host/a.tar",
        "pipe:curl -u me:{} https://host/a.tar",
        "pipe:fetch --token {} a.tar",
        "pipe:PGPASSWORD={} psql",
        "user=me password={}",
        '{{"client_secret": "{}"}}',
    ],
)
def test_a_secret_in_text_is_masked_and_leaves_no_mark(text):
    assert SECRET not in masked(text.format(SECRET))
    assert masked(text.format(SECRET)) == masked(text.format("another-one"))


@pytest.mark.parametrize(
    "text", ["s3://bucket/a@b/c", "http://host:80/a@b", "pipe:get --token $TOKEN", "eos_token=</s>", "key=label"]
)
def test_other_text_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("override", "variable"),
    [
        ("signature.token={}", ""),
        ("signature.credentials.user={}", ""),
        ("signature.url=ftp://me:{}@host/a", ""),
        ("signature.a=${{oc.env:UNSET_TOKEN,{}}}", ""),
        ("signature.a=${{oc.env:PGPASSWORD}}", "{}"),
        ("signature.a=host/${{oc.env:PGPASSWORD}}/path", "{}"),
        ("signature.a=${{oc.decode:${{oc.env:PGPASSWORD}}}}", "[{}, other]"),
        ("signature.a=${{oc.decode:${{oc.env:SETTINGS}}}}", "{{user: me, password: {}}}"),
        ("signature.a=${{oc.env:SETTINGS}}", "user=me password={}"),
    ],
)
def test_a_secret_is_not_stored_and_may_be_rotated(override, variable, monkeypatch):
    for step, secret in enumerate([SECRET, "battery-staple"], 1):
        monkeypatch.setenv("PGPASSWORD" if "PGPASSWORD" in override else "SETTINGS", variable.format(secret))
        assert drawbar.from_config(TOY, [override.format(secret)]).fit(stop_after=step).step == step
        assert secret not in stored()


def test_a_numeric_password_is_not_stored(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "918273645")
    drawbar.from_config(TOY, ["signature.pin=${oc.decode:${oc.env:DB_PASSWORD}}"]).fit(stop_after=1)
    assert "918273645" not in stored()


def test_a_secret_among_the_keywords_is_not_stored():
    tiny.trainer(1, {"save_dir": "run"}, vars={"api_key": SECRET, "copy": f"a/{SECRET}"}).fit()
    assert SECRET not in stored()


def test_other_text_from_the_environment_counts_and_has_no_plain_hash(monkeypatch):
    overrides = ["signature.column=${oc.env:TARGET_KEY}"]
    monkeypatch.setenv("TARGET_KEY", "prices")
    drawbar.from_config(TOY, overrides).fit(stop_after=1)
    monkeypatch.setenv("TARGET_KEY", "volumes")
    with pytest.raises(drawbar.ConfigError, match=r"signature\.column"):
        drawbar.from_config(TOY, overrides).fit()
    drawbar.from_config(TOY, overrides).fit(stop_after=2, accept_changes=True)
    for text in ("prices", "volumes"):
        assert text not in stored()
        assert hashlib.sha256(text.encode()).hexdigest()[:8] not in stored()


def test_the_forms_of_release_1_match_and_are_not_repeated():
    references = {"small": "${oc.env:SIZE}", "prices": "${oc.env:TARGET_KEY}"}
    saved = {
        "size": f"${{oc.env:SIZE}} #{hashlib.sha256(b'small').hexdigest()[:8]}",
        "column": "${oc.env:TARGET_KEY}",
        "url": f"ftp://me:{SECRET}@host/a",
    }

    def changes(**values):
        signature = Signature(Origin(from_environment=references))
        for key, value in values.items():
            signature.add(key, value)
        return signature.changes_from({"values": saved, "defaults": []})

    assert changes(size="small", column="prices", url="ftp://me:rotated@host/a") == []
    differing = changes(size="large", column="prices", url="ftp://me:rotated@host/b")
    assert [change.before for change in differing] == ["${oc.env:SIZE}", "ftp://me:***@host/a"]


def test_a_type_error_names_the_variable_and_not_its_text(monkeypatch):
    monkeypatch.setenv("SETTING", SECRET)
    with pytest.raises(drawbar.ConfigError, match=r"training\.seed: .* the text of \$\{oc\.env:SETTING\}") as caught:
        drawbar.from_config(TOY, ["training.seed=${oc.env:SETTING}"])
    assert SECRET not in str(caught.value)


def test_a_plugins_warning_is_masked_for_the_programs_own_handler(caplog):
    log = logging.getLogger("drawbar.some_plugin")

    def loss(model, batch):
        log.warning("cannot log in with %s", SECRET)
        return tiny.masked_loss(model, batch)

    tiny.trainer(1, loss=loss, vars={"password": SECRET}).fit()
    assert "cannot log in with ***" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_traceback_shows_no_secret_and_no_escape_code(command):
    Path("failing_login.py").write_text("def net(token):\n    raise ValueError(f'\\x1b]0;bad {token}')\n")
    config = {
        "model": {"use": "failing_login:net", "token": SECRET},
        "loss": "tiny:masked_loss",
        "train_data": {"use": "tensors", "inputs": [[1.0]]},
        "training": {"num_train_steps": 1},
    }
    Path("job.json").write_text(json.dumps(config))
    result = CliRunner().invoke(main, [command, "job.json"], color=True)
    assert result.exit_code == 1
    assert "ValueError: \\x1b]0;bad ***" in result.output
    assert SECRET not in result.output
