"""Reads and damages a run directory, with none of Drawbar's code."""

import functools
import hashlib
import json
import posixpath
import re
from collections import defaultdict

import numpy as np
import safetensors
import safetensors.numpy

from plans import BASE_CHANGES_AT, DAMAGED, FROZEN, MISSING

MANIFEST = "manifest.json"


class RunFiles:
    def __init__(self, fs, root):
        self._fs, self._root, self._known = fs, root, {}

    def read(self):
        """The content of each file by its path. An empty folder counts as a file."""
        self._fs.invalidate_cache()
        found = self._fs.find(self._root, detail=True, withdirs="file" in self._fs.protocol)
        parents = {posixpath.dirname(path) for path in found}
        return {
            posixpath.relpath(path, self._root): self._content(path, facts) if facts["type"] == "file" else b""
            for path, facts in found.items()
            if path not in parents and path != self._root
        }

    def put(self, path, content):
        """`None` removes the file."""
        if content is None:
            self._fs.rm_file(f"{self._root}/{path}")
        else:
            self._fs.pipe_file(f"{self._root}/{path}", content)

    def _content(self, path, facts):
        if (tag := facts.get("ETag")) is None:
            return self._fs.cat_file(path)
        if tag not in self._known:
            self._known[tag] = self._fs.cat_file(path)
        return self._known[tag]


def folder_of(step):
    return f"checkpoints/step-{step:09d}"


def committed_steps(files):
    matches = (re.fullmatch(rf"checkpoints/step-(\d+)/{MANIFEST}", path) for path in files)
    return sorted(int(match[1]) for match in matches if match)


def valid_steps(files):
    return [step for step in committed_steps(files) if _is_valid(files, step)]


def resumable_steps(files):
    """Those that are valid, or will be once the model as built has written their frozen parameters anew."""
    return [step for step in committed_steps(files) if _is_valid(files, step, mending=step < BASE_CHANGES_AT)]


def manifest_of(files, step):
    return json.loads(files[f"{folder_of(step)}/{MANIFEST}"])


def parts_of(files, step):
    """The manifest's entry for each of a checkpoint's files, by path."""
    manifest = manifest_of(files, step)
    own = {f"{folder_of(step)}/{name}": entry for name, entry in manifest["files"].items()}
    return own | {FROZEN + name: entry for name, entry in manifest.get("frozen", {}).items()}


def state_of(files, step):
    """All that a checkpoint holds but timings: the bytes of each tensor, and every other value.

    The model's tensors go by name alone, since it depends on the earlier saves whether frozen ones lie in shared files.
    """
    state = _flat("manifest", {key: manifest_of(files, step)[key] for key in ("finished", "consumed", "metrics")})
    for path, entry in sorted(parts_of(files, step).items()):
        content = files[path]
        tensors = dict(safetensors.deserialize(content))
        if path.startswith(FROZEN) or entry["section"] == "model":
            for name, tensor in tensors.items():  # shards are rows, in the order of the ranks
                state[f"model: {name}"] = state.get(f"model: {name}", b"") + bytes(tensor["data"])
            continue
        part = f"{entry['section']} of rank {entry['rank']}"
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        state |= _flat(part, json.loads(metadata.get("tree", "{}")))
        state |= {f"{part}: tensor {name}": tensor for name, tensor in tensors.items()}
    return without_timings(state)


def whole_state_of(files, step):
    """As `state_of`, for any layout: tensors are joined from their parts, and the ranks' own state is left out."""
    state, parts = {}, defaultdict(list)
    for path, entry in parts_of(files, step).items():
        content, section = files[path], entry.get("section", "model")
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        for name, tensor in safetensors.numpy.load(content).items() if section != "rank" else ():
            parts[f"{section}: {name}"].append((json.loads(metadata.get("offsets", "{}")).get(name), tensor))
        if section == "state" and "tree" in metadata:
            state |= _flat(section, json.loads(metadata["tree"]))
    for name, own in parts.items():
        places = [
            tuple(slice(at, at + n) for at, n in zip(start or [0] * each.ndim, each.shape, strict=True))
            for start, each in own
        ]
        whole = np.zeros([max(each.stop for each in axis) for axis in zip(*places, strict=True)], own[0][1].dtype)
        for place, (_, tensor) in zip(places, own, strict=True):
            whole[place] = tensor
        state[name] = whole.tolist()
    return without_timings(state)


def without_timings(values):
    return {name: value for name, value in values.items() if not re.search("per_second|elapsed", name)}


def damage(files, step, dice):
    """Returns the kind of fault, one of the checkpoint's files, and its new content."""
    parts = sorted(parts_of(files, step))
    shared = [path for path in parts if path.startswith(FROZEN)]
    path = dice.choice(dice.choice([[f"{folder_of(step)}/{MANIFEST}"], parts, shared or parts]))
    content = files[path]
    at = dice.randrange(len(content))
    if dice.random() < 0.45:
        return MISSING, path, None
    one_bit, zeroed = flipped(content, at, dice.randrange(8)), content[:at].ljust(len(content), b"\0")
    changed = dice.choice([one_bit, one_bit, content[:at], b"", content + b"\0", zeroed])
    return DAMAGED, path, changed if _harms(files, step, path, changed) else content[:-1]


def flipped(content, at, bit):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


def _harms(files, step, path, content):
    """Zeros may fall on zeros, and a flipped bit may turn a float's last digit into one that reads the same."""
    return not _is_valid(files | {path: content}, step)


def _is_valid(files, step, mending=False):
    try:
        manifest = manifest_of(files, step)
        own = manifest.pop("sha256") == _sha256(json.dumps(manifest, sort_keys=True).encode())
        needed = {path: e for path, e in parts_of(files, step).items() if not (mending and path.startswith(FROZEN))}
        return own and all(_sha256(files[path]) == entry["sha256"] for path, entry in needed.items())
    except (KeyError, ValueError, AttributeError):
        return False


@functools.lru_cache(64)
def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _flat(name, tree):
    if not tree or not isinstance(tree, dict):
        return {name: tree}
    return {path: leaf for key, value in tree.items() for path, leaf in _flat(f"{name}/{key}", value).items()}
