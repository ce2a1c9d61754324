"""Sources are built from Python here, where core cannot know what is secret."""

import functools
import http.server
import threading
import traceback
from pathlib import Path

import pytest

import drawbar
from drawbar_webdataset import WebDataset
from drawbar_webdataset.urls import has_credentials, redacted

SECRET = "hunter2hunter2"


@pytest.fixture
def host(monkeypatch):
    """A web server on loopback for the working folder."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(Path.cwd()))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def failure(shards, **options):
    with pytest.raises(drawbar.DrawbarError) as raised:
        list(WebDataset(shards, **options))
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("data/a?b=c@d.tar", "data/a?b=c@d.tar"),
        ("s3://bucket/s-00?.tar", "s3://bucket/s-00?.tar"),
        ("hf://datasets/me/set@main/a.tar", "hf://datasets/me/set@main/a.tar"),
        ("https://host:8080/a@b.tar", "https://host:8080/a@b.tar"),
        ("https://me:p@ss@host/a.tar?sig=x&y=z", "https://***@host/a.tar?***"),
        ("s3://id:a/b+c@bucket/a.tar", "s3://***@bucket/a.tar"),
        ("pipe:aws s3 cp s3://bucket/a.tar -", "pipe:aws *** s3://bucket/a.tar ***"),
        ("pipe:curl -H 'Key: x' 'https://host/a.tar?sig=x' | gunzip", "pipe:curl *** https://host/a.tar?*** | gunzip"),
        ("pipe:KEY=x fetch a.tar", "pipe:*** a.tar"),
    ],
)
def test_how_a_url_is_shown(url, shown):
    assert redacted(url) == shown


@pytest.mark.parametrize(
    "command",
    ["false --token {}", "cat {}", "cat --key={}", "cat $LOGIN", "./gone {}", "true {}", "echo {}", "cat a.tar # {}"],
)
def test_no_message_about_a_command_has_its_secret(write_tar, monkeypatch, command):
    monkeypatch.setenv("LOGIN", SECRET)
    write_tar("a.tar", {"a.cls": b"not a number"})
    assert SECRET not in failure("pipe:" + command.format(SECRET), retry_in_s=0)


def test_no_warning_of_a_retry_has_the_secret(caplog):
    failure(f"pipe:cat {SECRET}", retry_in_s=0.3)
    assert "pipe:cat ***: exit code 1 (cat: ***: No such file or directory). Trying again" in caplog.text


@pytest.mark.parametrize("name", ["gone.tar", "bad.tar", "gone.json", "bad.json", "a.tar", "a{.tar"])
@pytest.mark.parametrize("form", ["http://me:{secret}@{host}/{name}", "http://{host}/{name}?sig={secret}"])
def test_no_message_about_a_url_has_its_secret(write_tar, host, caplog, form, name):
    write_tar("a.tar", {"a.cls": b"not a number"})
    for bad in ("bad.tar", "bad.json"):
        Path(bad).write_text("<html>")
    message = failure(form.format(secret=SECRET, host=host, name=name), retry_in_s=0)
    assert f"{host}/{name}" in message
    assert SECRET not in message + caplog.text


@pytest.mark.parametrize("form", ["pipe:cat a.tar # {secret}", "http://{host}/a.tar?sig={secret}"])
def test_nothing_stored_has_the_secret_or_a_hash_to_test_a_guess_against(write_tar, host, form):
    local = WebDataset(write_tar("a.tar", {"a.bin": bytes(9000)}))
    names = []
    for cache in ("one", "two"):
        source = WebDataset(form.format(secret=SECRET, host=host), cache_dir=cache)
        assert (list(source), source.fingerprint()) == (list(local), local.fingerprint())
        names.append({path.name for path in Path(cache).glob("*/[0-9a-f]*")})
        assert not any(SECRET.encode() in path.read_bytes() for path in Path(cache).rglob("*") if path.is_file())
    assert names[0]
    assert names[0].isdisjoint(names[1])
    (salt,) = filter(Path.is_file, Path("one").iterdir())
    assert salt.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "form",
    [
        "https://me:{}@host/a.tar",
        "https://host/a.tar?X-Amz-Signature={}",
        "https://host/a.tar?sv=1&sig={}",
        "pipe:curl -H 'Authorization: Bearer {}' https://host/a.tar",
        "pipe:curl -u me:{} https://host/a.tar",
        "pipe:fetch --api-key {} a.tar",
        "pipe:HF_TOKEN={} fetch a.tar",
    ],
)
def test_a_credential_is_told_from_a_variable_that_names_it(form):
    assert has_credentials(form.format(SECRET))
    assert not form.startswith("pipe:") or not has_credentials(form.format("$LOGIN"))


def test_a_manifest_stores_no_credential(write_tar, shards, monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", SECRET)
    write_tar("tokens/a.tar", {"a.cls": b"1"})
    said = shards("index", f"pipe:cat tokens/a.tar # {SECRET}", "-o", "m.json", code=2)
    assert ("Write $NAME in its place" in said, SECRET in said, Path("m.json").exists()) == (True, False, False)
    shards("index", "pipe:cat tokens/a.tar # --token $STORE_TOKEN", "-o", "m.json")
    assert WebDataset("m.json", allow_pipe=True)[0]["cls"] == 1
    assert SECRET not in shards("show", f"pipe:cat tokens/a.tar # {SECRET}")
